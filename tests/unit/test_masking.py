"""Masking hides secrets in commands, messages and source code, and it breaks no code."""

import ast
import os
import sysconfig
from pathlib import Path

import pytest

from gpuwatch.analysis.recorded.source_file import SourceFile
from gpuwatch.capture.core.source_text import SourceText
from gpuwatch.masking.code import mask_code
from gpuwatch.masking.command import mask_command
from gpuwatch.masking.text import mask_text


@pytest.mark.parametrize(
    ("words", "masked"),
    [
        ("--password=x --apiKey 1234 --auth-token -z --lr 3", "--password=*** --apiKey *** --auth-token *** --lr 3"),
        ("--name anything model=resnet db.pin_code=x -pHunter2", "--name *** model=*** db.pin_code=*** ***"),
        ("DB.PASSWORD 1234 db.password=1234 --key key.py", "*** *** db.password=*** --key ***"),
        ("--url https://h/x?sig=abc abc== abcd=", "--url *** *** ***"),
        ("--num_key_value_heads 8 --max-tokens 5 --lr=3e-4 --gpus 0,1 --amp true --device cuda:1 seed=7", None),
        ("--use-auth-token --epochs 3", None),
    ],
)
def test_masking_a_command(words, masked):
    start = ["python", "-m", "torch.distributed.run", "--nproc-per-node", "2", "train.py"]
    assert mask_command([*start, *words.split()]) == [*start, *(masked or words).split()]


def test_masking_a_command_inside_a_shell_command():
    assert mask_command(["sh", "-c", "HF_TOKEN=abc python train.py"]) == ["sh", "-c", "HF_TOKEN=***"]
    assert mask_command(["sh", "-c", "login abc; python train.py"]) == ["sh", "-c", "***"]


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("cannot reach postgres://me:abc@db/x", "cannot reach postgres://***@db/x"),
        ("could not connect: host=db password=abc user=me", "could not connect: host=db password ***"),
        ("'abc' is not a valid token.", "'***' is not a valid token."),
        ("bad config\npassword:\n  abc\nend", "bad config\npassword:\n***\nend"),
        ("headers {'Authorization': 'Basic abc'}", "headers {'Authorization ***"),
        ("Expected all tensors to be on the same device, but found cuda:0 and cuda:1!", None),
        ("Expected query, key, and value to have the same device", None),
        ("the token is abc", "the token ***"),
        ("The size of token_ids (3) must match key_padding_mask (4) in the forward pass", None),
    ],
)
def test_masking_a_message(text, masked):
    assert mask_text(text) == (masked or text)


@pytest.mark.parametrize(
    ("line", "masked"),
    [
        ('wandb.login(key="abc123")', 'wandb.login(key="***")'),
        ("os.environ['HF_TOKEN'] = 'abc'  # mine", "os.environ['***'] = '***'  # ***"),
        ('add_argument("--token", default=b"abc", help="")', 'add_argument("***", default=b"***", help="")'),
        ('API_TOKEN = (\n    "abc"\n)\nname = "kept"', 'API_TOKEN = (\n    "***"\n)\nname = "kept"'),
        ('é = secret = """a\nb""" + "é"', 'é = secret = """***\n***""" + "***"'),
        ("# my API password:\n# abc\nX = 'abc'\nY = 'kept'", "# ***\n# ***\nX = '***'\nY = 'kept'"),
        ('connect("user=me\\npassword=abc")', 'connect("***")'),
        ('URL = "https://me:abc@host/x"', 'URL = "***"'),
        ("key = f\"{name}_{cfg.get('key')}\"  # 指标名称", 'key = f"***"  # ***'),
        ("loss = -token_logps * mask  # for each one", None),
        ("load(name, token=token); pad_token = tokenizer.pad_token", None),
        ('model(x, key_padding_mask=mask, mode="train")', None),
    ],
)
def test_masking_source(line, masked):
    assert mask_code(line + "\n") == (masked or line) + "\n"


class WithoutStrings(ast.NodeTransformer):
    def visit_JoinedStr(self, node):
        return ast.Constant("")

    def visit_Constant(self, node):
        return ast.Constant(type(node.value)()) if isinstance(node.value, (str, bytes)) else node


def transformers_files():
    """Every 40th by default, since all of them take minutes."""
    files = sorted(Path(sysconfig.get_path("purelib"), "transformers").rglob("*.py"))
    return files[:: 1 if os.environ.get("ALL_FILES") else 40]


def test_masked_files_parse_to_the_same_tree_and_any_outline_parses():
    changed = 0
    for path in transformers_files():
        if not (saved := path.read_bytes()):
            continue
        text = SourceText(str(path), saved)
        outline, masked = text.outline("", None), "\n".join(text.masked)
        for line in range(1, len(text.lines), 37):
            text.include_around(line)
        before, after = (ast.dump(WithoutStrings().visit(ast.parse(each))) for each in (saved, masked))
        assert ast.parse(SourceFile(outline, text.new_lines()).text), path
        assert (before == after, len(text.masked)) == (True, len(text.lines)), path
        changed += text.masked != text.lines
    assert changed > 10
