"""The source that MLX generates for a kernel, and the little that makes it C++."""

import re
from dataclasses import dataclass

_SIGNATURE = re.compile(r"\[\[kernel\]\] void (\w+)\((.*?)\) \{\n", re.S)
_INSTANCE = re.compile(r"^template \[\[host_name.* (\w+<.*>);$", re.M)
_PARAMETER = re.compile(r"(.*) (\w+) \[\[(\w+)(?:\(\d+\))?\]\]")


@dataclass(frozen=True)
class Source:
    name: str  # as given to mx.fast.metal_kernel
    header: str
    body: str
    text: str  # all that MLX hands to Apple's compiler after its own preamble

    @property
    def parameters(self):
        """(type, name, attribute) for each parameter of the generated signature."""
        listed = _SIGNATURE.search(self.text)[2].split(",\n")
        return [_PARAMETER.fullmatch(line.strip()).groups() for line in listed]

    def as_cpp(self):
        instance = _INSTANCE.search(self.text)
        function = instance[1] if instance else _SIGNATURE.search(self.text)[1]
        arguments, slot = [], 0
        for kind, _, attribute in self.parameters:
            if attribute == "buffer":
                arguments.append(f"{'*' * kind.endswith('&')}({kind[:-1]}*)buffers[{slot}]")
                slot += 1
            else:
                arguments.append(f"self.{attribute}")
        entry = (
            "void emulator::enter(void* const* buffers, Thread self) "
            f"{{ {function}({', '.join(arguments)}); }}"
        )
        text = without_attributes(_INSTANCE.sub("", self.text)) + entry
        text = text.replace("TS_GROUP_VARIABLE threadgroup", "TS_GROUP_VARIABLE static")
        # Each use of TS_SHAPE follows a `const`, and g++ refuses a second one.
        text = text.replace("TS_SHAPE constant", "TS_SHAPE")
        text = re.sub(r"\b(const constant|constant const|constant)\b", "const", text)
        text = re.sub(r"\b(device|threadgroup|thread)\b", "", text)
        return f'#define THREADGROUP\n#include "metal.h"\n#line 1 "{self.name}"\n{text}\n'


def without_attributes(text):
    return re.sub(r"\[\[(?:kernel|buffer\(\d+\)|\w*thread\w*)\]\]", "", text)


def generate(mx, kernel, inputs, options):
    """MLX cannot run a Metal kernel on Linux, but it can export one, with its exact source."""
    found = []
    mx.export_function(
        lambda event: event.get("name") == "CustomKernel" and found.append(event["arguments"][1]),
        lambda *arrays: kernel(inputs=list(arrays), **options),
        *(mx.zeros(array.shape, array.dtype) for array in inputs),
    )
    (text,) = found
    return text
