"""Reading the manual's Markdown, and the real objects that its examples may assume."""

import ast
import logging
import os
import re
import textwrap
import threading
from contextlib import contextmanager
from typing import NamedTuple

_FENCED = re.compile(
    r"^(?P<margin>[ >]*)(?P<fence>`{3,}|~{3,}) *(?P<language>[^\s`]*)[^\n`]*\n"
    r"(?P<code>.*?)^[ >]*(?P=fence)",
    re.MULTILINE | re.DOTALL,
)
_INDENTED = re.compile(r"(?<=\n\n)(?:(?: {4}|\t).*\n+)+")
_STATEMENTS = (ast.Import, ast.ImportFrom, ast.Assign, ast.Assert, ast.Call, ast.FunctionDef)


class Block(NamedTuple):
    language: str
    line: int  # of its opening fence
    code: str


def blocks(text, *languages):
    """The fenced blocks in these languages, or all of them."""
    found = []
    for match in _FENCED.finditer(text):
        code = re.sub(rf"(?m)^[ >]{{0,{len(match['margin'])}}}", "", match["code"])
        found.append(Block(match["language"], text.count("\n", 0, match.start()) + 1, code))
    return [block for block in found if not languages or block.language in languages]


def prose(text):
    return _FENCED.sub("", text)


def unrun_python(text):
    """The code of each block that is Python, but is not fenced as `python` or `py`."""
    others = [block for block in blocks(text) if block.language not in ("python", "py")]
    return [
        *(code for language, _, code in others if "py" in language.lower() or _is_python(code)),
        *filter(_is_python, map(textwrap.dedent, _INDENTED.findall(prose(text)))),
    ]


def _is_python(code):
    """JSON and many shell commands parse as Python too, but as bare expressions."""
    try:
        return any(isinstance(node, _STATEMENTS) for node in ast.walk(ast.parse(code)))
    except SyntaxError:
        return bool(re.search(r"(?m)^(>>> |import \w|from [\w.]+ import )", code))


def table_rows(text, heading):
    """The cells of the one table in a section, without its header."""
    section = text.split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"(?m)^\|(.*)\|$", section)[2:]
    return [[cell.strip() for cell in row.split("|")] for row in rows]


def training_job():
    """What a PyTorch script has before it saves, after one step."""
    import torch

    class Loader:
        position = 0

        def __next__(self):
            self.position += 1
            return torch.full((2, 4), 1 / self.position)

        def state_dict(self):
            return {"position": self.position}

        def load_state_dict(self, state):
            self.position = state["position"]

    model, loader = torch.nn.Linear(4, 3), Loader()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 10)
    model(next(loader)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}


@contextmanager
def bucket_on_loopback(name, monkeypatch):
    """With dummy keys and an explicit endpoint, so that no client looks anywhere else."""
    import boto3
    from botocore.config import Config
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, create_backend_app("s3"), threaded=False)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        for each in list(os.environ):
            if each.startswith(("AWS_", "GOOGLE_", "AZURE_")) or each.lower().endswith("_proxy"):
                monkeypatch.delenv(each)
        endpoint, key, secret = f"http://127.0.0.1:{server.port}", "dummy-key", "dummy-secret"
        for each in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"):
            monkeypatch.setenv(each, os.devnull)
        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", key)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", secret)
        monkeypatch.setenv("AWS_REGION", "us-east-1")
        monkeypatch.setenv("AWS_ALLOW_HTTP", "true")
        boto3.client(
            "s3",
            endpoint_url=endpoint,
            aws_access_key_id=key,
            aws_secret_access_key=secret,
            region_name="us-east-1",
            config=Config(proxies={}, defaults_mode="legacy"),
        ).create_bucket(Bucket=name)
        yield
    finally:
        server.shutdown()
        server.server_close()
