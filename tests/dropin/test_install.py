"""`install()` changes the whole process, so each story runs in its own."""

import subprocess
import sys

from llamaprefix.testing import tiny_model


def run(program):
    command = [sys.executable, "-c", program, str(tiny_model())]
    return subprocess.run(command, capture_output=True, text=True, check=True)


def test_a_framework_that_looks_the_class_up_gets_ours_with_the_config():
    result = run("""
import pickle, sys, llama_cpp, llamaprefix
llamaprefix.install({"ram": 4096})
llm = llama_cpp.Llama(model_path=sys.argv[1], verbose=False)
assert isinstance(llm, llamaprefix.Llama) and isinstance(llm, llama_cpp.llama.Llama)
assert llama_cpp.Llama(sys.argv[1], prefix_cache=False, verbose=False).prefix_cache is None
print(pickle.loads(pickle.dumps(llm)).prefix_cache.stats().memory_capacity)
""")
    assert (result.stdout.strip(), "too late" in result.stderr) == ("4096", False)


def test_it_says_when_a_module_has_already_bound_the_name():
    result = run("from llama_cpp import Llama; import llamaprefix; llamaprefix.install()")
    assert "came too late for __main__" in result.stderr
