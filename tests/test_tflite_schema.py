"""Holds our flatbuffer schema against the code that LiteRT generated from its own."""

import inspect
import re

import pytest
from ai_edge_litert import schema_py_generated as theirs

from support import REPOSITORY

FOLDER = REPOSITORY / "schemas/flatbuffers"
TEXT = re.sub(r"//.*", "", (FOLDER / "tflite.fbs").read_text())
SCALARS = {"bool": "Bool", "byte": "Int8", "ubyte": "Uint8", "ushort": "Uint16", "int": "Int32", "uint": "Uint32"}
SCALARS |= {"long": "Int64", "ulong": "Uint64", "float": "Float32"}


def declarations(keyword):
    return dict(re.findall(rf"{keyword} (\w+)(?:: byte)? {{([^}}]*)}}", TEXT))


TABLES, ENUMS, UNIONS = declarations("table"), declarations("enum"), declarations("union")
SCALARS |= dict.fromkeys(ENUMS, "Int8")


def their_members(name):
    return {member: code for member, code in vars(getattr(theirs, name)).items() if not member.startswith("_")}


def our_fields(table):
    """Slot, name, type and default of each field that is not deprecated. A union takes a slot for its tag first."""
    slot = 0
    for name, kind, default, deprecated in re.findall(r"(\w+): ([\w\[\]]+)(?: = (\S+))?( \(deprecated\))?;", table):
        slot += kind in UNIONS
        if not deprecated:
            yield slot, name.title().replace("_", ""), kind, float({"true": 1, "": 0}.get(default, default))
        slot += 1


@pytest.mark.parametrize("table", sorted(set(TABLES) - {"Unread"}))
def test_fields_have_their_slots_types_and_defaults(table):
    fields = list(our_fields(TABLES[table]))
    assert fields
    for slot, name, kind, default in fields:
        adder = inspect.getsource(getattr(theirs, f"{table}Add{name}"))
        stored, their_slot, their_default = re.search(r"Prepend(\w+)Slot\((\d+), .*, (\S+)\)", adder).groups()
        assert (stored, int(their_slot), float(their_default)) == (SCALARS.get(kind, "UOffsetTRelative"), slot, default)
        if kind.startswith("[") and kind[1:-1] in SCALARS:
            assert f".{SCALARS[kind[1:-1]]}Flags" in inspect.getsource(getattr(getattr(theirs, table), name))


@pytest.mark.parametrize("enum", ENUMS)
def test_enums_have_their_values(enum):
    ours = {member: code for code, member in enumerate(re.findall(r"\w+", ENUMS[enum]))}
    assert ours == their_members(enum)


@pytest.mark.parametrize("union", UNIONS)
def test_union_members_have_their_tags(union):
    ours = {member: int(tag) for member, tag in re.findall(r"(\w+) = (\d+)", UNIONS[union])}
    assert ours and ours.items() <= their_members(union).items()


def test_builtins_have_their_codes():
    names = (FOLDER / "builtins.txt").read_text().split()
    assert {name: code for code, name in enumerate(names)} == their_members("BuiltinOperator")
