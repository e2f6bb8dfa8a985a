"""A kernel as PTX text: its entry, its control flow, and a rule for every other operation."""

from gemmsmith.backends.ptx import arithmetic, asynchronous, memory, pairs
from gemmsmith.backends.ptx.doubles import held_as_doubles
from gemmsmith.backends.ptx.writer import REGISTER_TYPES, RULES, Writer, lowers
from gemmsmith.ir import Block, Kernel, Op, Param
from gemmsmith.targets import Target

RULE_MODULES = (arithmetic, asynchronous, memory, pairs)  # Importing them fills RULES.


def _param_name(name: str) -> str:
    return "arg_" + name.replace(".", "_")


def _declaration(param: Param) -> str:
    name = _param_name(param.name)
    return (
        f".param .align 64 .b8 {name}[{param.size}]"
        if param.type == "tensor_map"
        else f".param .b{8 * param.size} {name}"
    )


def print_ptx(kernel: Kernel, target: Target) -> str:
    w, signature = Writer(target, held_as_doubles(kernel.body)), kernel.signature
    _print_block(w, kernel.body, "")
    lines = [
        *(f"// {line}" for line in kernel.header),
        f".version {target.ptx_version}",
        f".target {target.name}",
        ".address_size 64",
        ".extern .shared .align 1024 .b8 dynamic_shared[];",
        f".visible .entry {signature.name}(",
        ",\n".join(f"    {_declaration(param)}" for param in signature.params),
        ")",
        f".maxntid {signature.threads}",
        f".minnctapersm {kernel.occupancy}",
        *([".explicitcluster", f".reqnctapercluster {signature.cluster}"] if signature.cluster > 1 else []),
        "{",
        *(f"    .reg {type} %{kind}<{w.counts[kind] + 1}>;" for kind, type in REGISTER_TYPES.items()),
        "    .reg .b32 %shared;",
        "    mov.u32 %shared, dynamic_shared;",
        *w.lines,
        "    ret;",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _print_block(w: Writer, block: Block, loop_end: str) -> None:
    for op in block:
        if op.name == "if":
            branch, skip = "bra.uni" if op.args[0].uniform else "bra", w.new_label()
            w.emit(branch, skip, guard="!" + w.name(op.args[0]))
            _print_block(w, op.blocks[0], loop_end)
            if op.blocks[1]:
                otherwise, skip = skip, w.new_label()
                w.emit(branch, skip)
                w.place(otherwise)
                _print_block(w, op.blocks[1], loop_end)
            w.place(skip)
        elif op.name == "loop":
            head, end = w.new_label(), w.new_label()
            w.place(head)
            w.lines.append('    .pragma "nounroll";')
            _print_block(w, op.blocks[0], end)
            w.emit("bra.uni", head)
            w.place(end)
        elif op.name == "break":
            w.emit("bra.uni", loop_end, guard=w.name(op.args[0]))
        else:
            RULES[op.name](w, op)


@lowers("param")
def _param(w: Writer, op: Op) -> None:
    name, result = _param_name(op.attrs["param"]), op.results[0]
    if op.attrs["kind"] == "tensor_map":
        w.emit("cvta.param.u64", w.name(result), w.compute("d", "mov.b64", name))
    else:
        w.emit(f"ld.param.b{32 * result.type.words}", w.name(result), f"[{name}]")


@lowers("thread_id", "group_id")
def _position(w: Writer, op: Op) -> None:
    w.emit("mov.u32", w.name(op.results[0]), "%tid.x" if op.name == "thread_id" else "%ctaid.x")


@lowers("first_lane", "exchange_lanes")
def _shuffle(w: Writer, op: Op) -> None:
    mode, lane = ("idx", 0) if op.name == "first_lane" else ("bfly", op.attrs["mask"])
    words = [
        w.compute("r", f"shfl.sync.{mode}.b32", word, str(lane), "31", "-1") for word in w.word_registers(op.args[0])
    ]
    w.set_words(op.results[0], words)


@lowers("elect")
def _elect(w: Writer, op: Op) -> None:
    w.emit("elect.sync", f"_|{w.name(op.results[0])}", "-1")


@lowers("exit")
def _exit(w: Writer, op: Op) -> None:
    w.emit("ret")


@lowers("section")
def _section(w: Writer, op: Op) -> None:
    w.lines += ["", f"    // {op.attrs['title']}"]
