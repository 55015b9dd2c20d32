"""Puts the report together: the figures at a glance, the kernels' times, the two drawings, and the code."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from importlib import resources
from typing import Any

from supple.cli.output import size_text
from supple.cli.page.figures import Node, graph, memory_plan
from supple.cli.page.markup import Markup, element
from supple.cli.trace import Trace
from supple.kernel.stmt import Kernel
from supple.profiling import KernelProfile, Limits
from supple.script.printer import to_script

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
)


def document(
    title: str,
    facts: Sequence[str],
    kernels: Mapping[str, Kernel],
    timed: Mapping[str, KernelProfile],
    limits: Limits,
    trace: Trace,
    layers: Sequence[Sequence[Any]] = (),
) -> str:
    """`timed` has the kernels that ran, slowest first, by their names in `kernels`. `layers` are the quantiser's."""
    nodes = {
        name: Node(
            f"kernel-{number}",
            ", ".join(kernel.attrs.get("operators", ())) or name,
            timed[name].seconds / timed[name].calls if name in timed else 0,
        )
        for number, (name, kernel) in enumerate(kernels.items())
    }
    machine = f"{limits.flops / 1e9:.0f} GFLOP/s of arithmetic or {limits.bytes / 1e9:.0f} GB/s from memory"
    body = [
        element("h1", title),
        element("p", *(element("code", fact) for fact in facts), class_="facts"),
        _tiles(list(timed.values()), trace),
        _section(
            "time",
            "Time per kernel",
            f"The dark part of a bar is the least time that this machine could take, at {machine}. "
            "Data that stays in a cache can beat the second limit.",
            _times(timed, nodes, trace),
        ),
        *([_layers(layers)] if layers else []),
        _section(
            "graph",
            "Fused graph",
            "Each box is one kernel call, with the operators that it fuses, shaded by its time. It links to its code.",
            element("div", graph(trace, nodes), class_="scroll", tabindex="0"),
        ),
        _section(
            "memory",
            "Memory plan",
            "Each rectangle is a tensor: across, the kernel calls that it lives through, and upwards, its addresses. "
            "Blue ones share the arena. Orange ones have storage of their own, as results do.",
            memory_plan(trace, nodes),
        ),
        _section(
            "code",
            "Kernel code",
            "The scheduled loops, as they go to the code generator.",
            *(_code(name, kernels[name], nodes[name]) for name in {**timed, **kernels}),
        ),
    ]
    style = element("style", Markup((resources.files(__package__) / "style.css").read_text("utf-8")))
    head = element("head", _HEAD, element("title", f"{title}: Supple report"), style)
    return f"<!doctype html>\n{element('html', head, element('body', *body), lang='en')}\n"


def _section(anchor: str, heading: str, explanation: str, *content: str) -> Markup:
    return element("section", element("h2", heading), element("p", explanation), *content, id=anchor)


def _layers(layers: Sequence[Sequence[Any]]) -> Markup:
    head = element("tr", *(element("th", name) for name in ("Layer", "Weights", "Format", "Error")))
    cells = [
        (f"{at}. {op}", "x".join(map(str, shape)), name, f"{error:.2%}")
        for at, (op, shape, name, error) in enumerate(layers, 1)
    ]
    return _section(
        "layers",
        "Rounded weights",
        "The layers in the order in which they run. The error is the root mean square of the rounding over that of the "
        "weights, on a sample of the outputs.",
        element("table", head, *(element("tr", *(element("td", cell) for cell in row)) for row in cells)),
    )


def _tiles(timed: Sequence[KernelProfile], trace: Trace) -> Markup:
    seconds = sum(kernel.seconds for kernel in timed)
    least = sum(kernel.seconds * min(kernel.share_of_limit, 1) for kernel in timed)
    figures = [
        (f"{seconds * 1e3:.3g} ms", "in kernels"),
        (f"{least / (seconds or 1):.0%}", "of the machine's limit"),
        (str(len(timed)), f"kernels, in {sum(kernel.calls for kernel in timed)} calls"),
        (size_text(trace.arena_bytes), "of arena"),
    ]
    return element("div", *(element("div", element("b", value), label) for value, label in figures), class_="tiles")


def _times(timed: Mapping[str, KernelProfile], nodes: Mapping[str, Node], trace: Trace) -> Markup:
    results = {step.kernel: ", ".join(step.results[:1]) for step in trace.steps}
    slowest = max((kernel.seconds for kernel in timed.values()), default=1)
    headings = ("Operators and result", "Calls", "ms", "GFLOP/s", "GB/s", "Of limit", "")
    rows = [element("tr", *(element("th", heading) for heading in headings))]
    for name, x in timed.items():
        limit = element("div", style=f"width:{min(x.share_of_limit, 1):.1%}")
        result = element("span", results.get(name, ""), class_="faint")
        cells = (
            element("a", nodes[name].label, result, href=f"#{nodes[name].anchor}"),
            str(x.calls),
            f"{x.seconds * 1e3:.3f}",
            f"{x.flops / x.seconds / 1e9:.1f}",
            f"{x.bytes / x.seconds / 1e9:.1f}",
            f"{x.share_of_limit:.0%}",
            element("div", limit, class_="bar", style=f"width:{x.seconds / slowest:.1%}"),
        )
        rows.append(element("tr", *(element("td", cell) for cell in cells)))
    return element("div", element("table", *rows), class_="wide")


def _code(name: str, kernel: Kernel, node: Node) -> Markup:
    # A link to an element inside a closed `details` opens it.
    code = element("pre", str(to_script(kernel, "kernel")), id=node.anchor)
    return element("details", element("summary", name, element("span", node.label, class_="faint")), code)
