"""Remembered segments and pieces give what stock's tokenizer gives."""

import functools
import random

import gguf
import pytest

from llamaprefix.engine.lifetime import Lifetime
from llamaprefix.engine.segments import safe_cuts
from llamaprefix.engine.vocabulary import Vocabulary
from tests.support import Stock, stock, user, words, wrapped

OVERLAPPING = ["<a>", "a>b", "<c>", "x<c>", "<d>", "y<d", "<e>", "<e>e", "[F]", "<g>", "  "]
LONG_PIECE = "z" * 40


@pytest.fixture(scope="module", params=["llama", "phi3"])
def vocabulary(request, tmp_path_factory):
    """A SentencePiece vocabulary, which puts a space after special tokens. Phi-3's eat spaces."""
    path = tmp_path_factory.mktemp("vocabulary") / "vocabulary.gguf"
    plain = [*"abcdefgxy<>[]F▁", "ab", "▁a", "▁ab", LONG_PIECE]
    special = ["<unk>", "<s>", "</s>", "<|endoftext|>", *OVERLAPPING]
    octets = [f"<0x{byte:02X}>" for byte in range(256)]
    kinds = gguf.TokenType
    out = gguf.GGUFWriter(path, "llama")
    out.add_name(request.param)
    out.add_tokenizer_model("llama")
    out.add_token_list([*special, *octets, *plain])
    out.add_token_types(
        [kinds.CONTROL] * len(special) + [kinds.BYTE] * 256 + [kinds.NORMAL] * len(plain)
    )
    out.write_header_to_file()
    out.write_kv_data_to_file()
    out.close()
    return Stock(str(path), vocab_only=True, verbose=False)


def test_only_special_tokens_that_nothing_overlaps_are_cuts(vocabulary):
    expected = {b"<unk>", b"<s>", b"</s>", b"<|endoftext|>", b"[F]", b"<g>"}
    assert safe_cuts(vocabulary._model.vocab) == expected


@pytest.mark.sweep
def test_a_growing_text_is_tokenized_as_by_stock(vocabulary):
    ours, rng, text = Vocabulary(vocabulary, Lifetime()), random.Random(0), b""
    parts = [*OVERLAPPING, "</s>", *"abxye<> \n", "ab"]
    for _ in range(60):
        text += "".join(rng.choices(parts, k=80)).encode()
        for add_bos in (False, True):
            ids = vocabulary.tokenize(text, add_bos, special=True)
            assert ours._tokenize_long(text, add_bos, "") == ids
        for special in (False, True):
            assert ours.detokenize(ids, special=special) == vocabulary.detokenize(
                ids, None, special
            )


def test_a_long_piece_is_whole(vocabulary):
    ours = Vocabulary(vocabulary, Lifetime())
    assert ours.detokenize([vocabulary.n_vocab() - 1]) == LONG_PIECE.encode()


def test_a_history_is_tokenized_once_in_its_namespace_until_it_is_forgotten(load):
    llm, sizes = load(n_ctx=8192), []
    chat = [user(words(seed, 300)) for seed in range(20)]

    def note(real, vocab, text, size, *rest):
        sizes.append(size)
        return real(vocab, text, size, *rest)

    def tokenized(llm, messages):
        sizes.clear()
        with wrapped("llama_tokenize", note):
            llm.prefix_cache.lookup(messages)
        return sum(sizes)

    again = functools.partial(tokenized, messages=chat)
    assert again(llm) > 6000 and tokenized(llm, [*chat, user("More")]) < 400
    private = llm.with_cache(store=False)
    assert min(again(llm.with_cache(namespace="other")), again(private), again(private)) > 6000
    llm.prefix_cache.forget(chat[:1])
    assert again(llm) > 6000
    text = "<|im_end|>".join(message["content"] for message in chat).encode()
    assert llm.tokenize(text, special=True) == stock().tokenize(text, special=True)
