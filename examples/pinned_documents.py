"""Questions over documents that are read once, and then stay cached whatever else runs.

python pinned_documents.py model.gguf manual.txt prices.txt
"""

import sys
from pathlib import Path
from typing import Any

from llamaprefix import Llama

if len(sys.argv) < 3:
    sys.exit(__doc__)
model, *paths = sys.argv[1:]
llm = Llama(model, n_ctx=8192, verbose=False)

# The document comes first and the question last, so that every question shares the document.
documents: dict[str, Any] = {
    path: {"role": "system", "content": f"Answer from this text:\n{Path(path).read_text()}"}
    for path in paths
}
pins = [llm.prefix_cache.pin([document]) for document in documents.values()]

for question in ("What is this text about?", "Does it give any dates?"):
    for path, document in documents.items():
        reply: Any = llm.with_cache(on_report=print).create_chat_completion(
            [document, {"role": "user", "content": question}], max_tokens=40
        )
        print(f"{path}: {question} {reply['choices'][0]['message']['content']!r}\n")

print(llm.prefix_cache.picture())
for pin in pins:
    pin.release()
