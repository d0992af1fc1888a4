"""What Apple's compiler would reject and a C++ compiler would not: a text check, a type check."""

import re
import subprocess

from tests.emulator import build
from tests.emulator.source import without_attributes
from tests.support.tools import CLANG, need

_SPACES = r"(?:device|threadgroup|thread|constant|TS_DEVICE|TS_SHARED|TS_OWN|TS_SHAPE)"
_TYPES = r"(?:void|bool|float|u?int|u?short|u?long|u?char|u?int\d+_t|u32|u64|[A-Z]|[A-Z][a-z]\w*)"

_FORBIDDEN = {
    "a lambda": r"(?<![\w\])])\[[&=\w, ]*\]\s*[({]",
    "goto": r"\bgoto\b",
    "a derived class": r"\b(?:struct|class)\s+\w+\s*:",
    "a member function, whose address space differs between versions of Metal": (
        r"\bstruct\s+\w+\s*\{[^{}]*\("
    ),
    "a type that Metal lacks": r"\bdouble\b|\blong\s+long\b|\b(?:0x[\da-fA-F]+|\d+)[uU]?(?:ll|LL)",
    "a double literal": r"(?<![\w.])\d+\.\d*(?:e[-+]?\d+)?(?![\w.])",
    "the standard library": r"\bstd::|#\s*include\s*<",
    "C++ that Metal leaves out": r"\b(?:new|delete|throw|try|virtual|typeid|register|static)\b",
    "a word that Metal reserves": (
        r"\b(?:half|bfloat|kernel|vertex|fragment|tile|patch|mesh|object|visible|sampler|texture"
        r"|array|uniform|vec|matrix|packed|ray_data|stitchable|intersection)\b"
    ),
    "a pointer or reference without an address space": (
        rf"(?:^|[(,;{{<])\s*(?:const\s+)?(?!{_SPACES}){_TYPES}[*&]"
    ),
}


def text_faults(text):
    """What the text of a kernel or header holds that it must not."""
    code = re.sub(r'//.*|#include ".*"', "", text)
    return [
        f"{what}: {found[0].strip()}"
        for what, pattern in _FORBIDDEN.items()
        for found in re.finditer(pattern, code, re.MULTILINE)
    ]


_OPENCL = (
    "-x cl -target spir64 -cl-std=clc++2021 -cl-no-stdinc -fsyntax-only -Xclang -ast-dump "
    "-Xclang -cl-ext=-all,+__opencl_c_generic_address_space "
    "-Werror -Wall -Wpre-c++17-compat -Wshorten-64-to-32 -Wsign-conversion -Wno-unknown-pragmas "
    "-Wno-unused-const-variable -Wno-pragma-once-outside-header"
)
# Clang copies no struct without the generic address space, which is also where it puts a pointer
# that names none. The parameters of implicit constructors have no names.
_GENERIC = re.compile(
    r"(?:(?:Var|Field|Function)Decl .* (?!used |referenced )[a-z_]\w*"
    r"|(?:CStyle|Reinterpret)CastExpr .*>) '[^']*__generic.*"
)
_AS_OPENCL = {
    "device": "__global",
    "threadgroup": "__local",
    "thread": "__private",
    "constant": "__constant",
    "THREADGROUP": "__local",
}


def type_faults(source):
    """Clang's complaints about a generated source, read as C++ for OpenCL.

    That language has Metal's address spaces, and no doubles, conversions between spaces, mutable
    globals or threadgroup variables outside a kernel.
    """
    defines = "".join(f"#define {name} {space}\n" for name, space in _AS_OPENCL.items())
    text = without_attributes(source.text.replace("[[kernel]]", "__kernel"))
    done = subprocess.run(
        [need(*CLANG), *_OPENCL.split(), f"-I{build.HERE}", "-"],
        input=f'{defines}#include "metal.h"\n#line 1 "{source.name}"\n{text}',
        capture_output=True,
        text=True,
    )
    if done.returncode:
        return done.stderr
    return "".join(f"no address space: {line}\n" for line in _GENERIC.findall(done.stdout))
