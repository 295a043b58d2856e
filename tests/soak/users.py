"""Users of a server: they chat, edit, hang up and delete, and check what they are told."""

import contextlib
import http.client
import json
import random
import threading
from collections import Counter

import numpy as np

from llamaprefix import ChatHandler
from llamaprefix.serve.users import salt_of_user
from llamaprefix.store.directory import FOLDER
from tests.support import EOS, QUIET, TOLERANCE, WAIT, Stock, is_on_disk, system, user, words

RULES = [words(seed, length) for seed, length in enumerate((40, 150, 300))]
LONGEST_CHAT, MOST_CHATS = 900, 4  # characters; of one user
TEMPERATURES = (0, 0, 0.8)
CHECKED_SHARE = 0.05  # of the replies on Chat Completions
WEIGHTS = {"turn": 70, "edit": 12, "regenerate": 18, "hang_up": 10, "forget": 8, "clear": 1}
WEIGHTS |= {"warm": 10, "pin": 2, "say_again": 3}


class Oracle:
    """Stock `Llama`, which starts from nothing each time."""

    def __init__(self, model):
        self._stock = Stock(str(model), n_ctx=2048, logits_all=True, flash_attn=True, **QUIET)
        self._lock = threading.Lock()

    def check(self, prompt, logprobs):
        reply = [each["bytes"][0] for each in logprobs]
        with self._lock:
            self._stock.reset()
            self._stock._ctx.kv_cache_clear()
            self._stock.eval(prompt + reply)
            rows = self._stock.scores[len(prompt) - 1 :][: len(reply)].copy()
        expected = Stock.logits_to_logprobs(rows)[range(len(reply)), reply]
        error = np.abs(expected - [each["logprob"] for each in logprobs]).max()
        assert error <= 2 * TOLERANCE, f"a reply's logprobs differ from cold by {error}"

    def close(self):
        self._stock.close()


class Users:
    """A few users on one connection, so that each does one thing at a time."""

    weights = WEIGHTS | {"look_up": 60, "count_tokens": 60, "watch": 1}

    def __init__(self, seed, oracle, directory):
        self.totals = Counter()
        self._rng, self._oracle, self._directory = random.Random(seed), oracle, directory
        self._chats = {f"{seed}-{number}": [] for number in range(4)}
        self._server = self._http = None

    def run(self, server, operations):
        self._server = server
        self._http = http.client.HTTPConnection("127.0.0.1", server.port, WAIT)
        goal = self.totals["operations"] + operations
        with contextlib.closing(self._http):
            while self.totals["operations"] < goal:
                (action,) = self._rng.choices(list(self.weights), self.weights.values())
                name = self._rng.choice(list(self._chats))
                getattr(self, action)(name, self._chat_of(name))

    def turn(self, name, chat):
        reply = self._reply(name, chat)
        chat += [{"role": "assistant", "content": reply}, user(self._question())]

    def edit(self, name, chat):
        index = self._rng.randrange(1, len(chat), 2)
        chat[index:] = [user(self._words(40) if index == 1 else chat[index]["content"][:20] + "?")]
        self.totals["edits"] += 1
        self.turn(name, chat)

    def regenerate(self, name, chat):
        self._reply(name, chat[:-2] if len(chat) > 2 else chat)

    def say_again(self, name, chat):
        """A long reply, twice. Drafts don't pay on a tiny model's short ones."""
        for _ in range(2):
            self._reply(name, chat, longest=160, temperatures=[0])

    def hang_up(self, name, chat):
        """Sometimes the chat is deleted at once, while the server may still be answering."""
        body = {"messages": chat, "max_tokens": 200, "stream": True, "logit_bias": {EOS: -100}}
        with contextlib.closing(self._send("/v1/chat/completions", body | {"user": name})) as reply:
            while not (line := reply.readline()).startswith(b"data:"):
                assert line, "a stream ended before its first event"
            assert b'"error"' not in line, line
            self._http.close()
        self.totals.update(["generations", "disconnects"])
        if self._rng.random() < 0.2:
            self.forget(name, chat)

    def forget(self, name, chat):
        self._chats[name].remove(chat)
        self._post("/cache/forget", {"messages": chat[:2], "user": name})
        self._check_gone(name, chat, alone=False)

    def clear(self, name, chat):
        self._chats[name].clear()
        self._post("/cache/clear", {"user": name})
        self._check_gone(name, chat, alone=True)

    def warm(self, name, chat):
        self._post("/cache/warm", {"messages": chat[:2], "user": name})

    def pin(self, name, chat):
        body = {"messages": chat[:1], "user": name}
        assert self._post("/cache/pin", body)["pinned"]
        assert self._post("/cache/unpin", body)["released"]

    def look_up(self, name, chat):
        report = self._post("/cache/lookup", {"messages": chat, "user": name})
        assert report["cached_tokens"] < report["prompt_tokens"]

    def count_tokens(self, name, chat):
        count = self._post("/tokenize", {"messages": chat, "user": name})["count"]
        assert count > sum(len(message["content"]) for message in chat)

    def watch(self, name, chat):
        assert self._send(self._rng.choice(["/metrics", "/cache/overview?text=true"])).read()

    def _chat_of(self, name):
        chats = self._chats[name]
        chats[:] = [chat for chat in chats if len(json.dumps(chat)) < LONGEST_CHAT]
        if not chats or (len(chats) < MOST_CHATS and self._rng.random() < 0.1):
            chats.append([system(self._rng.choice(RULES)), user(self._words(40))])
        return self._rng.choice(chats)

    def _words(self, length):
        return "".join(self._rng.choices("abcdefghijklmnopqrstuvwxyz0123456789", k=length))

    def _question(self):
        return self._words(self._rng.randint(1, 60))

    def _reply(self, name, chat, longest=24, temperatures=TEMPERATURES):
        """In any protocol, streamed or not. Each names its user in its own way."""
        rng = self._rng
        common = {"temperature": rng.choice(temperatures), "logit_bias": {EOS: -100}}
        length, way = longest - rng.randrange(24), rng.random()
        self.totals["generations"] += 1
        if way < 0.15:
            body = {"input": chat, "max_output_tokens": length, "safety_identifier": name}
            return self._post("/v1/responses", common | body)["output"][-1]["content"][0]["text"]
        body = common | {"messages": chat, "max_tokens": length}
        if way < 0.3:
            blocks = self._post("/v1/messages", body | {"metadata": {"user_id": name}})["content"]
            return "".join(block.get("text", "") for block in blocks)
        if way < 0.55:
            return self._streamed(body | {"user": name, "stream": True})
        is_checked = rng.random() < CHECKED_SHARE
        body |= {"user": name, "logprobs": is_checked}
        choice = self._post("/v1/chat/completions", body)["choices"][0]
        if is_checked:
            self._check_reply(name, chat, choice)
        return choice["message"]["content"]

    def _check_reply(self, name, chat, choice):
        prompt = self._post("/tokenize", {"messages": chat, "user": name})["tokens"]
        self._oracle.check(prompt, choice["logprobs"]["content"])
        self.totals["replies checked against cold"] += 1

    def _streamed(self, body):
        *events, last, _ = self._send("/v1/chat/completions", body).read().decode().split("\n\n")
        assert last == "data: [DONE]", last
        chunks = (json.loads(event[5:]) for event in events if event.startswith("data:"))
        return "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)

    def _check_gone(self, name, chat, *, alone):
        """Another chat of the user's may start with the same few characters."""
        matched = self._post("/cache/lookup", {"messages": chat, "user": name})["matched_tokens"]
        assert matched <= (0 if alone else len(chat[0]["content"]) + 24), "deleted text was found"
        secret = chat[1]["content"]
        assert not is_on_disk(self._directory / FOLDER, list(secret.encode()), "index.sqlite3")
        self.totals["deletions"] += 1

    def _post(self, path, body):
        return json.load(self._send(path, body))

    def _send(self, path, body=None):
        self.totals.update(["operations", "requests over HTTP"])
        headers = {"Content-Type": "application/json"}
        self._http.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        reply = self._http.getresponse()
        assert reply.status == 200, f"{path}: {reply.status} {reply.read()}"
        return reply


class DirectUsers(Users):
    """The same users, who call the server's own model without HTTP, which is quicker."""

    weights = WEIGHTS | {"look_up": 1500, "count_tokens": 4500}

    def hang_up(self, name, chat):
        body = {"max_tokens": 200, "stream": True, "logit_bias": {EOS: -100}}
        with contextlib.closing(self._view(name).create_chat_completion(chat, **body)) as stream:
            next(stream)
            self.totals.update(["generations", "disconnects"])
            if self._rng.random() < 0.2:
                self.forget(name, chat)
                next(stream)

    def pin(self, name, chat):
        self._view(name).prefix_cache.pin(chat[:1]).release()

    def _reply(self, name, chat, longest=24, temperatures=TEMPERATURES):
        body = {"temperature": self._rng.choice(temperatures), "logit_bias": {EOS: -100}}
        is_checked = self._rng.random() < CHECKED_SHARE
        body |= {"max_tokens": longest - self._rng.randrange(24), "logprobs": is_checked}
        choice = self._view(name).create_chat_completion(chat, **body)["choices"][0]
        self.totals["generations"] += 1
        if is_checked:
            self._check_reply(name, chat, choice)
        return choice["message"]["content"]

    def _post(self, path, body):
        llm, chat = self._view(body["user"]), body.get("messages")
        if path == "/tokenize":
            tokens = llm._renderer().whole(chat, None)
            return {"tokens": tokens, "count": len(tokens)}
        result = getattr(llm.prefix_cache, path.removeprefix("/cache/"))(*[chat] * bool(chat))
        counts = ("cached_tokens", "matched_tokens", "prompt_tokens")
        return {name: getattr(result, name, None) for name in counts}

    def _view(self, name):
        self.totals["operations"] += 1
        llm = self._server.llm.with_cache(namespace=salt_of_user(name))
        llm.chat_handler = ChatHandler()
        return llm
