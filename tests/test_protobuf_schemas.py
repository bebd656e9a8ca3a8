"""Our `.proto` files agree with the descriptors in TensorFlow's and ONNX's own packages."""

import importlib
import re

import pytest
from google.protobuf import descriptor_pool
from google.protobuf.descriptor_pb2 import FieldDescriptorProto

from support import REPOSITORY

# LiteRT-LM itself reads what its schema makes, in the tests of language models.
FILES = sorted(path for path in (REPOSITORY / "schemas/proto").rglob("*.proto") if path.stem != "litert_lm")
BLOCK = re.compile(r"(message|enum|oneof) (\w+) \{")
FIELD = re.compile(r"(?:(optional|repeated) )?(map<.*>|[\w.]+) (\w+) = (\d+)(?: \[packed = true\])?;")
VALUE = re.compile(r"(\w+) = (\d+);")


def type_of(field):
    """As a `.proto` file spells it, without the names of enclosing messages."""
    if field.message_type and field.message_type.GetOptions().map_entry:
        return f"map<{', '.join(map(type_of, field.message_type.fields))}>"
    named = field.message_type or field.enum_type
    return named.name if named else FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()


def declarations(path):
    """Each line that declares a field or an enum's value, with the full name of its message or enum."""
    blocks = []
    for line in (line.split("//")[0].strip() for line in path.read_text().splitlines()):
        if package := re.fullmatch(r"package (\w+);", line):
            blocks.append(package[1])
        elif block := BLOCK.fullmatch(line):
            blocks.append("" if block[1] == "oneof" else block[2])
        elif line == "}":
            blocks.pop()
        elif line and not line.startswith(("syntax ", "import ")):
            yield ".".join(filter(None, blocks)), line


@pytest.fixture(scope="module")
def pool():
    for module in ("onnx", "tensorflow.core.protobuf.saved_model_pb2", "tensorflow.core.protobuf.tensor_bundle_pb2"):
        importlib.import_module(module)
    return descriptor_pool.Default()


def test_both_formats_have_schemas():
    assert {owner.split(".")[0] for path in FILES for owner, _ in declarations(path)} == {"onnx", "tensorflow"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_names_numbers_and_types_agree(pool, path):
    for owner, line in declarations(path):
        if value := VALUE.fullmatch(line):
            assert pool.FindEnumTypeByName(owner).values_by_name[value[1]].number == int(value[2]), f"{owner}: {line}"
            continue
        label, kind, name, number = FIELD.fullmatch(line).groups()
        real = pool.FindMessageTypeByName(owner).fields_by_name[name]
        ours = (int(number), kind.split(".")[-1], label == "repeated" or kind.startswith("map<"))
        assert ours == (real.number, type_of(real), real.is_repeated), f"{owner}: {line}"
