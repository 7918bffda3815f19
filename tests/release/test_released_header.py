"""Today's lastbit.h gives each released constant its value, and each released field its place."""

import os
import re
import subprocess

from released import RELEASE, ROOT


def released_expressions():
    header = (RELEASE / "include/lastbit/lastbit.h").read_text(encoding="utf-8")
    header = re.sub(r"/\*.*?\*/", "", header, flags=re.S)
    yield from re.findall(r"(LASTBIT_\w+) =", header)
    yield "sizeof(lastbit_array)"  # it has no `size`, so it cannot grow
    for name, body in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.S):
        for field in re.findall(r"(\w+)(?:\[\w+\])?;", body):
            yield f"offsetof({name}, {field})"
            yield f"sizeof((({name}*)0)->{field})"


def test_constants_and_fields_are_where_they_were(tmp_path):
    lines = [f'printf("{x} %d\\n", (int){x});' for x in released_expressions()]
    source, program = tmp_path / "probe.c", tmp_path / "probe"
    source.write_text(
        f"#include <lastbit/lastbit.h>\n#include <stdio.h>\nint main(void) {{ {''.join(lines)} }}\n"
    )

    def under(root):
        compiler = os.environ.get("CC", "cc")
        subprocess.run(
            [compiler, "-std=c99", "-I", root / "include", source, "-o", program], check=True
        )
        return subprocess.check_output([program], text=True).splitlines()

    released = under(RELEASE)
    assert "LASTBIT_PROFILE_INVARIANT_1 2" in released
    assert "sizeof(((lastbit_rope_tables_args*)0)->mrope_section) 24" in released
    assert under(ROOT) == released
