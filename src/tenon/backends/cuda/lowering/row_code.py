"""Prints ops that each work within a row as one kernel, out of the parts in kernels/fused_row_ops.cu."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tenon.backends.cuda.fusion.row_ops import Tokens, axes_of
from tenon.backends.cuda.lowering.emitter import Argument, Emitter, TensorRef
from tenon.backends.cuda.runtime.device import Type
from tenon.backends.cuda.runtime.kernel import expression, literal, specialise, with_resources
from tenon.backends.cuda.runtime.weight_layouts import padded
from tenon.core.ir import ops
from tenon.core.ir.graph import Node, Value
from tenon.formats.weight import Weight
from tenon.util.maths import ceil_div

# The most threads of a block, and the values that each has in flight: in all, and side by side. With rows enough to
# fill the card, smaller blocks and wider loads keep more bytes on their way. That changes the order of a norm's sum.
FEW_ROWS_BLOCK, MANY_ROWS_BLOCK = (512, 8, 1), (256, 16, 4)
PROLOGUE_THREADS = 256
WARP_CANDIDATES = 512  # the most that one warp chooses from
FEW_COLUMNS = 4  # are at most one in so many
SHARED_VALUES = 10 << 10  # what is kept beyond these goes to the arena


def lower_row_ops(emit: Emitter, nodes: Sequence[Node], outputs: Mapping[Value, TensorRef]) -> None:
    """Emits one kernel that computes `nodes`, and writes `outputs`."""
    rows = emit.rows(nodes[-1].output)
    tuning = emit.target.tuning
    # A few rows take as long as their loads that wait for a norm's sum, so those go to shared memory at the start.
    is_staged = rows <= tuning.fused_launch_rows and any(isinstance(node.op, ops.RmsNorm) for node in nodes[:-1])
    staging_room = min(tuning.staged_row_bytes, emit.target.card.block_shared_bytes // 3)
    printer = _Printer(emit, rows, staging_room if is_staged else 0)
    reads: Counter[Value] = Counter(outputs.keys())
    for node in nodes:
        for index, value in enumerate(node.inputs):
            reads[emit.target.program.whole(value)[0]] += _reads(node, index)
    written = 1
    for node in nodes:
        value, function = node.output, printer.function(node)
        # A norm's result is cheaper to work out again than to fetch from the arena.
        cheap = node.op.free_to_reread or (isinstance(node.op, ops.RmsNorm) and value.width > printer.shared_left)
        if reads[value] > 1 and not cheap:
            kept = printer.storage(value.width)
            printer.lines.append(f"keep<{value.width}>({kept}, {function});")
            function = kept
        printer.functions[value] = function
        if value in outputs:
            printer.write(outputs[value], value.width, function)
            written = max(written, value.width)

    widest = max(value.width for node in nodes for value in (*node.inputs, node.output))
    has_many = rows > tuning.vector_rows and not tuning.deterministic
    most_threads, in_flight, vector = MANY_ROWS_BLOCK if has_many else FEW_ROWS_BLOCK
    threads = min(max(1 << (widest // 4).bit_length(), 32), most_threads)
    piece = in_flight * threads
    if rows == 1 and tuning.fused_launch_rows and not tuning.deterministic:
        threads = min(threads, PROLOGUE_THREADS)  # leaves room for the matmuls whose prologue this may be
    staging = [*printer.staging, "wait_for_staged_rows();"] if printer.staged_bytes else []
    lines = [*printer.preamble, "wait_for_inputs();", *staging, *printer.lines]
    code = "\n    ".join(["INLINE void run_row_ops(const Args& args, i64 row) {", *lines]) + "\n}"
    constants = {"arguments": len(printer.arguments), "piece": piece, "vector": vector}
    kernel = specialise("fused_row_ops", threads, printer.staged_bytes, None, code, **constants)
    kernel = with_resources(kernel, static_bytes=4 * (SHARED_VALUES - printer.shared_left) + printer.search_bytes)
    # A few rows cannot fill the card, so several blocks share each, unless they would all write the same scratch.
    pieces = 1 if printer.uses_arena else min(ceil_div(written, piece), max(emit.target.card.processors // rows, 1))
    emit.call(kernel, (rows, pieces), printer.arguments)


def _reads(node: Node, index: int) -> int:
    """How often an op reads one of its inputs, up to 2. A gather of a few columns can work those out again."""
    if isinstance(node.op, ops.Gather) and index == 0 and FEW_COLUMNS * node.output.width <= node.inputs[0].width:
        return 0
    return 2 if _rereads(node, index) else 1


def _rereads(node: Node, index: int) -> bool:
    """Whether an op reads the values of one of its inputs more than once."""
    match node.op:
        case ops.RmsNorm() | ops.Rope() | ops.Softmax() | ops.Total():
            return True
        case ops.Rowwise() | ops.Embed():
            return node.inputs[index].width < node.output.width
        case ops.TopK():
            return node.inputs[0].width > WARP_CANDIDATES
        case ops.Mix(parts):
            return index == 0 or node.inputs[0].width > parts
    return False


class _Printer:
    """Prints a kernel's body. Most methods define a C++ function from a column to a float, and return its name."""

    def __init__(self, emit: Emitter, rows: int, staging_room: int) -> None:
        self._emit = emit
        self._rows = rows
        self._names = 0
        self.arguments: list[Argument] = []
        self.preamble: list[str] = []  # may read nothing that a kernel writes
        self.staging: list[str] = []  # copies inputs to shared memory
        self.lines: list[str] = []
        self.functions: dict[Value, str] = {}
        self.shared_left, self.uses_arena = SHARED_VALUES, False
        self._staging_room = staging_room
        self.staged_bytes = self.search_bytes = 0  # of shared memory: for copies, and for the candidates of top-ks

    def function(self, node: Node) -> str:
        emit = self._emit
        width = node.output.width
        widths = [value.width for value in node.inputs]
        inputs = [self._read(value) for value in node.inputs]
        x = inputs[0] if inputs else ""
        match node.op:
            case Tokens():
                tokens = self._words(emit.section(emit.sections.tokens))
                sampled_tokens = self._words(emit.resident.sampler.sampled_tokens)
                return self._each(self._let(f"token_at({tokens}, {sampled_tokens}, row)"))
            case ops.Positions():
                return self._each(self._let(self._position()))
            case ops.InputRows(replaces, kind):
                start, token_inputs = self._token_inputs(emit.sections.channels[kind])
                return self._each(f"{start} >= 0 ? {token_inputs}({start} + i) : {f'{x}(i)' if replaces else 0}")
            case ops.Embed(table):
                index = f"to_index({x}(i / {table.columns}), {table.rows})"
                return self._each(f"{self._weight(table, warm=False)}({index} * {table.columns} + i % {table.columns})")
            case ops.RmsNorm(weight, eps):
                dim = weight.columns
                factors = self.storage(width // weight.columns)
                self.lines.append(f"norm_factors<{width // dim}, {dim}>({factors}, {x}, {literal(eps)});")
                gain = f"{self._weight(weight)}({'i' if dim == width else f'i % {dim}'})"
                return self._each(f"{x}(i) * ({_repeated(factors, width // dim, width)} * {gain})")
            case ops.Rope() as rope:
                return self._rope(rope, x)
            case ops.Rowwise(formula, vectors):
                sized = zip(
                    [*inputs, *map(self._weight, vectors)], [*widths, *(v.columns for v in vectors)], strict=True
                )
                operands = ", ".join(_repeated(operand, size, width) for operand, size in sized)
                return self._each(expression(formula), before=f"const float in[] = {{{operands}}}; ")
            case ops.Columns(start):
                return self._each(f"{x}(i + {start})")
            case ops.Concat():
                if all(value is node.inputs[0] for value in node.inputs):
                    return self._each(f"{x}(i % {widths[0]})")
                starts = [sum(widths[:index]) for index in range(len(widths))]
                parts = [f"{part}(i - {start})" for part, start in zip(inputs, starts, strict=True)]
                branches = [f"i < {end} ? {part} : " for end, part in zip(starts[1:], parts, strict=False)]
                return self._each("".join(branches) + parts[-1])
            case ops.Total():
                return self._each(self._let(f"reduce_row<{widths[0]}>({x}, Sum(), 0)"))
            case ops.Softmax():
                largest = self._let(f"reduce_row<{width}>({x}, Largest(), minus_infinity())")
                powers = self._each(f"__expf({x}(i) - {largest})")
                return self._each(f"{powers}(i) * {self._let(f'1 / reduce_row<{width}>({powers}, Sum(), 0)')}")
            case ops.TopK(groups):
                ids = self.storage(width)
                self.search_bytes += 8 * min(widths[0], WARP_CANDIDATES)
                search = "top_k" if widths[0] <= WARP_CANDIDATES else "block_top_k"
                self.lines.append(f"{search}<{groups:d}, {widths[0] // groups}, {width // groups}>({ids}, {x});")
                return ids
            case ops.Gather(order):
                return self._each(f"{x}(to_index({self._weight(order) if order else inputs[1]}(i), {widths[0]}))")
            case ops.Mix(count, transposed, matrix):
                sums = widths[0] // count
                mixed = self._weight(matrix) if matrix else inputs[1]
                return self._each(f"mixed<{count}, {sums}, {width // sums}, {transposed:d}>({x}, {mixed}, i)")
            case ops.Sinkhorn(size, rounds, eps):
                result = self.storage(width)
                self.lines.append(f"sinkhorn<{size:d}>({result}, {x}, {rounds:d}, {literal(eps)});")
                return result
        raise NotImplementedError(node.op)

    def storage(self, width: int) -> str:
        """Room for a row of f32: in shared memory while that lasts, then in the arena."""
        if width > self.shared_left:
            self.uses_arena = True
            return self.row(self._emit.buffer(self._rows, width, Type.F32))
        self.shared_left -= width
        name = self._name()
        self.preamble.append(f"alignas(16) __shared__ float {name}_at[{width}]; const Row<F32> {name}{{{name}_at, 0}};")
        return name

    def write(self, tensor: TensorRef, width: int, function: str) -> None:
        if tensor.type == Type.FP8_LINES:
            codes, scales, rows = map(self._argument, tensor.with_scales())
            to = f"{{static_cast<u8*>({codes}), static_cast<float*>({scales}), i64({rows})}}"
            self.lines.append(f"write_fp8<{width}>({to}, row, {function});")
        else:
            self.lines.append(f"write<{width}>({self.row(tensor)}, {function});")
        self.lines.append(f"have_written({len(self.arguments) - 1});")

    def row(self, tensor: TensorRef) -> str:
        name = self._name()
        self.preamble.append(
            f"const Row<{tensor.type.name}> {name}{{{self._argument(tensor)}, row * {tensor.stride}}};"
        )
        return name

    def _rope(self, rope: ops.Rope, x: str) -> str:
        pairs = len(rope.frequencies)
        frequencies = self.row(TensorRef(None, self._emit.resident.frequencies[rope]))
        angles = self.storage(2 * pairs)
        position = self._each(f"{self._position()} / {rope.stride:d} * {rope.stride:d} + {rope.shift:d}")
        if rope.axes:
            start, token_inputs = self._token_inputs(self._emit.sections.mrope_positions)
            axes = self._weight(axes_of(rope))
            position = self._each(f"{start} >= 0 ? {token_inputs}({start} + int({axes}(i))) : {position}(i)")
        self.preamble.append(f"warm<{pairs}>({frequencies}.matrix);")
        self.lines.append(f"fill_angles<{pairs}>({angles}, {frequencies}, {position}, {literal(rope.magnitude)});")
        return self._each(f"rotated<{rope.dim:d}, {rope.before:d}, {pairs}, {rope.adjacent:d}>({x}, {angles}, i)")

    def _read(self, value: Value) -> str:
        if value not in self.functions:
            whole, column = self._emit.target.program.whole(value)
            made_here = whole in self.functions
            self.functions[value] = (
                self._each(f"{self.functions[whole]}(i + {column})") if made_here else self._input(value)
            )
        return self.functions[value]

    def _input(self, value: Value) -> str:
        tensor = self._emit.tensor(value)
        name = self.row(tensor)
        return self._stage(name, tensor.type.size * padded(value.width), self.staging) or name

    def _stage(self, row: str, size: int, lines: list[str]) -> str | None:
        """A copy of a row of `size` bytes in shared memory, if there is room. It is started in `lines`."""
        if self.staged_bytes + size > self._staging_room:
            return None
        name = self._name()
        lines.append(f"const auto {name} = stage<{size}>({self.staged_bytes}, {row});")
        self.staged_bytes += size
        return name

    def _weight(self, weight: Weight, warm: bool = True) -> str:
        name = self.row(self._emit.tensor((weight,)))
        if warm and (staged := self._stage(name, 4 * padded(weight.rows * weight.columns), self.preamble)):
            return staged
        if warm:
            self.preamble.append(f"warm<{weight.rows * weight.columns}>({name}.matrix);")
        return name

    def _token_inputs(self, section: int) -> tuple[str, str]:
        """Where the row's own values start among those that the host has sent, or -1; and those values."""
        start = self._name()
        self.preamble.append(f"const int {start} = {self._words(self._emit.section(section))}[row];")
        return start, self.row(TensorRef(None, self._emit.resident.token_inputs))

    def _position(self) -> str:
        return f"{self._words(self._emit.section(self._emit.sections.positions))}[row]"

    def _words(self, address: int) -> str:
        return f"static_cast<const int*>({self._argument(address)})"

    def _argument(self, argument: Argument) -> str:
        self.arguments.append(argument)
        return f"args.at[{len(self.arguments) - 1}]"

    def _each(self, value: str, before: str = "") -> str:
        name = self._name()
        self.lines.append(f"const auto {name} = [&](u32 i) -> float {{ {before}return {value}; }};")
        return name

    def _let(self, value: str) -> str:
        """Names one float."""
        name = self._name()
        self.lines.append(f"const float {name} = {value};")
        return name

    def _name(self) -> str:
        self._names += 1
        return f"v{self._names}"


def _repeated(function: str, size: int, width: int) -> str:
    """Column `i` of a row of `width`, read from a function of `size` values that are each repeated to fill it."""
    if size == width:
        return f"{function}(i)"
    return f"{function}(0)" if size == 1 else f"{function}(i / {width // size})"
