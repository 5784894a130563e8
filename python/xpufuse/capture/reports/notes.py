"""What explain() and report() both say of a graph, and how they print it."""

from collections.abc import Iterable, Iterator, Sequence

from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch.fx import GraphModule

from xpufuse.capture.replay.segment import Segment
from xpufuse.graph.nodes import Site

_MOST_NAMES = 2


def segments_of(graph: GraphModule) -> list[Segment]:
    return [segment for node in graph.graph.nodes if (segment := node.meta.get("segment"))]


def sites_of(graph: GraphModule) -> Iterator[Site]:
    for node in graph.graph.nodes:
        if segment := node.meta.get("segment"):
            yield from sites_of(segment.module)
        elif site := node.meta.get("site"):
            yield site


def notes_on(graph: GraphModule) -> Iterator[str]:
    """Its layout, and what keeps its calls from being replayed."""
    if reason := graph.meta.get("layout"):
        yield f"Channels-last is not used: {reason}."
    for reason, names in graph.meta.get("unreplayed", {}).items():
        yield f"Not replayed, because {reason}: {listed(names)}"
    for segment in segments_of(graph):
        yield "Calls that repeat are replayed as device graphs."
        for reason in [*segment.refusals]:
            yield f"Some calls were not replayed, because {reason}."


def listed(names: Iterable[str]) -> str:
    distinct = [*dict.fromkeys(filter(None, names))]
    return ", ".join(distinct[:_MOST_NAMES] + ["..."] * (len(distinct) > _MOST_NAMES))


def table(title: str, headings: Sequence[str], rows: Iterable[Iterable[object]]) -> Table:
    found = Table(*headings, title=title, box=None)
    for column in found.columns:
        column.overflow = "fold"
    for cells in rows:
        found.add_row(*(Text(str(each)) for each in cells))
    return found


def show(*parts: Table | str) -> None:
    """Leaves out the tables that are empty."""
    shown = [each for each in parts if isinstance(each, str) or each.rows]
    Console(markup=False, highlight=False, emoji=False).print(*shown, sep="\n")
