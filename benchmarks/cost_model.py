"""An estimate of a step's time on an H100, from the text of its compiled HLO.

A kernel takes a launch, plus the longest of three times: that of its bytes, of its matrix products
and of its element-wise instructions. The constants are fitted to kernel times measured on an H100.
"""

import collections
import dataclasses
import functools
import math
import re
from typing import NamedTuple

LAUNCH_SECONDS = 1.3e-6
HOST_SYNC_SECONDS = 10e-6  # To read the predicate of a conditional, or of a loop of unknown length.
BYTES_PER_SECOND = 2.6e12
INSTRUCTIONS_PER_SECOND = 14e12
FLOPS = {"bf16": 750e12, "tf32": 350e12, "f32": 40e12}
# A solver takes a time for each column, which it processes in sequence, and one for its operations.
SOLVER_COLUMN_SECONDS = 2e-6
SOLVER_FLOPS = {"geqrf": 0.28e12, "default": 5e12}
UNKNOWN_TRIP_COUNT = 2.3  # The mean passes that orthonormalize a block, measured on a small GPT.

_INSTRUCTION = re.compile(r"\s*(?:ROOT )?(%\S+) = (.+?) ([a-z][a-z-]*)\(([^)]*)\)(.*)")
_ARRAY_TYPE = re.compile(r"(pred|[a-z]+\d+)\[([\d,]*)\]")
_KERNELS = ("fusion", "copy", "custom-call")
_SLICES = ("slice", "dynamic-slice")
_FREE = {"parameter", "constant", "bitcast", "bitcast-convert", "broadcast", "tuple", *_SLICES}
_FREE |= {"dynamic-update-slice", "concatenate"}
_COLLECTIVE = re.compile(r"(all-\w+(-all)?|reduce-scatter|collective-permute)(-done)?")


@dataclasses.dataclass(frozen=True)
class Cost:
    seconds: float = 0.0
    kernel_count: float = 0.0
    byte_count: float = 0.0
    received_byte_count: float = 0.0  # The results of collectives, which `seconds` leaves out.

    def __add__(self, other):
        return Cost(*map(sum, zip(*map(dataclasses.astuple, (self, other)), strict=True)))

    def __rmul__(self, factor):
        return Cost(*(factor * x for x in dataclasses.astuple(self)))


class Instruction(NamedTuple):
    arrays: list  # The dtype and shape of each result.
    opcode: str
    operands: list
    attributes: str

    @property
    def byte_count(self):
        return sum(
            math.prod(shape) * int(re.sub(r"\D", "", dtype) or 8) // 8
            for dtype, shape in self.arrays
        )

    @property
    def size(self):
        return math.prod(self.arrays[0][1]) if self.arrays else 0

    def find_attribute(self, pattern):
        match = re.search(pattern, self.attributes)
        return match and match[1]


def parse_computations(text):
    """Each computation's instructions by name, and the name of the entry computation."""
    computations, instructions = {}, {}
    for line in re.sub(r"/\*.*?\*/", "", text).splitlines():
        if header := re.match(r"(?:ENTRY )?(%\S+) \(.*\{$", line):
            instructions = computations[header[1]] = {}
        elif match := _INSTRUCTION.match(line):
            name, result_type, opcode, operands, attributes = match.groups()
            arrays = [
                (dtype, [int(n) for n in shape.split(",") if n])
                for dtype, shape in _ARRAY_TYPE.findall(result_type)
            ]
            operands = [operands] if opcode == "parameter" else re.findall(r"%[^\s,]+", operands)
            instructions[name] = Instruction(arrays, opcode, operands, attributes)
    return computations, re.search(r"^ENTRY (%\S+)", text, re.MULTILINE)[1]


def measure_fusion(fusion, body):
    """Its bytes and element-wise instructions, of which a slice needs only a part."""
    # The share of each instruction's elements that its users read, from the root backward.
    shares, reads = collections.Counter({list(body)[-1]: 1}), {}
    for name, x in reversed(body.items()):
        share = min(shares[name], 1)
        if x.opcode == "parameter":
            operand = fusion.operands[int(x.operands[0])]
            reads[operand] = max(reads.get(operand, 0), share * x.byte_count)
            continue
        if x.opcode in _SLICES:
            share *= x.size / body[x.operands[0]].size
        shares.update(dict.fromkeys(x.operands[x.opcode == "dynamic-update-slice" :], share))
    updates = (x for x in body.values() if x.opcode == "dynamic-update-slice")
    unwritten = sum(x.byte_count - body[x.operands[1]].byte_count for x in updates)
    computed = (min(shares[name], 1) * x.size for name, x in body.items() if x.opcode not in _FREE)
    return sum(reads.values()) + max(fusion.byte_count - unwritten, 0), sum(computed)


def estimate_product_seconds(product, scope):
    dtype, shape = scope[product.operands[0]].arrays[0]
    axes = product.find_attribute(r'lhs_contracting_dim\w+"?[=:][{\[]([^}\]]*)')
    flop_count = 2 * product.size * math.prod(shape[int(x)] for x in re.findall(r"\d+", axes))
    if dtype != "bf16":
        dtype = "f32" if "highest" in product.attributes.lower() else "tf32"
    return flop_count / FLOPS[dtype]


def estimate_solver_seconds(call, scope):
    """A factorization of m × n matrices has about m·n² operations for each."""
    arrays = [scope[name].arrays[0][1] for name in call.operands]
    shape = max(arrays, key=math.prod)
    column_count, target = min(shape[-2:]), call.find_attribute(r'custom_call_target="(.*?)"')
    flops = SOLVER_FLOPS["geqrf" if "geqrf" in target else "default"]
    return column_count * (SOLVER_COLUMN_SECONDS + 4 / 3 * math.prod(shape) / flops)


def estimate_kernel(kernel, scope, computations):
    byte_count = kernel.byte_count + sum(scope[x].byte_count for x in set(kernel.operands))
    compute_seconds = 0.0
    if kernel.opcode == "fusion":
        body = computations[kernel.find_attribute(r"calls=(%[^\s,]+)")]
        byte_count, instruction_count = measure_fusion(kernel, body)
        products = [estimate_product_seconds(x, body) for x in body.values() if x.opcode == "dot"]
        compute_seconds = max(sum(products), instruction_count / INSTRUCTIONS_PER_SECOND)
    elif "gemm_backend_config" in kernel.attributes:
        compute_seconds = estimate_product_seconds(kernel, scope)
        byte_count -= kernel._replace(arrays=kernel.arrays[1:]).byte_count  # The workspace.
    elif re.search("solver|Solve", kernel.attributes.partition("metadata")[0]):
        compute_seconds = estimate_solver_seconds(kernel, scope)
    elif "AllocateBuffer" in kernel.attributes:
        return Cost()
    return Cost(LAUNCH_SECONDS + max(byte_count / BYTES_PER_SECOND, compute_seconds), 1, byte_count)


def estimate_cost(text, refresh_share=0.0):
    """The mean cost of a step, if each conditional takes its longest branch in that share of steps.

    On a mesh it is the cost for each device.
    """
    computations, entry = parse_computations(text)

    @functools.cache
    def estimate_computation(name):
        scope = computations[name]
        return sum((estimate_instruction(x, scope) for x in scope.values()), Cost())

    def estimate_instruction(x, scope):
        if x.opcode in _KERNELS:
            return estimate_kernel(x, scope, computations)
        if _COLLECTIVE.fullmatch(x.opcode):
            return Cost(received_byte_count=x.byte_count)
        if x.opcode not in ("while", "conditional", "call", "async-start"):
            return Cost()
        callees = re.findall(r"%[^\s,}]+", x.attributes.partition("metadata")[0])
        costs = [estimate_computation(name) for name in callees if name in computations]
        if x.opcode == "conditional":
            costs.sort(key=lambda cost: cost.seconds)
            mean = (1 - refresh_share) * costs[0] + refresh_share * costs[-1]
            return mean + Cost(HOST_SYNC_SECONDS)
        if x.opcode != "while":
            return sum(costs, Cost())
        if trip_count := x.find_attribute(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(trip_count) * sum(costs, Cost())
        return UNKNOWN_TRIP_COUNT * sum(costs, Cost(HOST_SYNC_SECONDS))

    return estimate_computation(entry)
