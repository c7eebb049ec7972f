"""The table and the plot of `peers.py`, from its journal."""

from collections import defaultdict
from dataclasses import dataclass

COLOURS = {"Foredraft": "#0b6fb8", "llama.cpp": "#d9822b", "OpenVINO": "#7b61a8", "transformers": "#8a8a8a"}
COLUMNS = ["Model", "Side", "Prompts", "Prefill", "Decode", "End to end", "Load, s", "Peak, MB"]
LEADS = ["Decode over plain", "End to end", "Decode over the best peer", "Prefill", "End to end"]


@dataclass
class Row:
    model: str
    side: str
    bits: int
    turns: list
    """The journal's lines in which it took part."""

    @property
    def plain(self):
        """The side that runs the same program and format without drafting."""
        return f"{self.side.rpartition(' ')[0]} plain"

    def total(self, field, side=None):
        return sum(turn["answers"][side or self.side][field] for turn in self.turns)

    def decode(self, side=None):
        return sum(turn["count"] - 1 for turn in self.turns) / self.total("decode", side)

    def prefill(self, side=None):
        return sum(turn["prompt_size"] for turn in self.turns) / self.total("prefill", side)

    def end_to_end(self, side=None):
        return sum(turn["count"] for turn in self.turns) / (self.total("prefill", side) + self.total("decode", side))

    def leads(self):
        """Its speeds over its own plain side's, and over the best of any peer's sides that took turns with it."""
        sides = self.turns[0]["answers"]
        own = [side for side in sides if side == self.plain]
        peers = [side for side in sides if not side.startswith("Foredraft")]
        pairs = [(self.decode, own), (self.end_to_end, own)]
        pairs += [(speed, peers) for speed in (self.decode, self.prefill, self.end_to_end)]
        return [f"{speed() / max(map(speed, others)):.2f}" if others else "" for speed, others in pairs]

    def cells(self):
        last = self.turns[-1]["answers"]
        return [
            self.model.rpartition("/")[2],
            self.side,
            len(self.turns),
            f"{self.prefill():.0f}",
            f"{self.decode():.1f}",
            f"{self.end_to_end():.1f}",
            f"{last[self.side]['load']:.1f}",
            f"{max(turn['answers'][self.side]['peak'] for turn in self.turns) / 1e6:,.0f}",
        ]


def rows_of(turns):
    """A side that ran with several sets of others is shown with the set that had the most prompts."""
    series = defaultdict(list)
    for turn in turns:
        series[turn["model"], turn["bits"], tuple(turn["answers"])].append(turn)
    rows = {}
    for (model, bits, sides), together in sorted(series.items(), key=lambda item: -len(item[1])):
        for side in sides:
            rows.setdefault((model, side), Row(model, side, bits, together))
    models, peers = list(dict.fromkeys(turn["model"] for turn in turns)), list(COLOURS)
    return sorted(rows.values(), key=lambda row: (models.index(row.model), -row.bits, peers.index(row.side.split()[0])))


def table(turns):
    tokens = {(t["model"], side, t["id"]): answer["tokens"] for t in turns for side, answer in t["answers"].items()}
    lines = []
    for row in rows_of(turns):
        pairs = [(tokens.get((row.model, row.plain, t["id"])), t["answers"][row.side]["tokens"]) for t in row.turns]
        same = [wanted == got for wanted, got in pairs if wanted and row.side != row.plain]
        lines.append([*row.cells(), f"{sum(same)} of {len(same)}" if same else ""])
    return _markdown([*COLUMNS, "Same text as plain"], lines)


def leads(turns):
    """What each of Foredraft's ways to draft gains."""
    rows = [row for row in rows_of(turns) if row.side.startswith("Foredraft") and row.side != row.plain]
    return _markdown([*COLUMNS[:2], *LEADS], [[*row.cells()[:2], *row.leads()] for row in rows])


def _markdown(header, lines):
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in [header, ["---"] * len(header), *lines])


def plot(turns, path):
    """Decoding speed: for each peer and format, plain and at its best."""
    from matplotlib.figure import Figure

    speeds = defaultdict(lambda: defaultdict(dict))
    for row in rows_of(turns):
        name, _, mode = row.side.rpartition(" ")
        speeds[row.model][row.bits, name][mode] = row.decode()
    figure = Figure((5.5 * len(speeds), 4.2), layout="constrained")
    for axes, (model, sides) in zip(figure.subplots(1, len(speeds), squeeze=False)[0], speeds.items(), strict=True):
        places = [index + 0.6 * (16, 8, 4).index(bits) for index, (bits, _) in enumerate(sides)]
        colours = [COLOURS[name.split()[0]] for _, name in sides]
        best = axes.barh(places, [max(modes.values()) for modes in sides.values()], color=colours, alpha=0.45)
        axes.barh(places, [modes.get("plain", 0) for modes in sides.values()], color=colours)
        axes.bar_label(best, [max(modes, key=modes.get) for modes in sides.values()], padding=3, fontsize=8)
        axes.set_yticks(places, [name for _, name in sides])
        axes.set(title=model.rpartition("/")[2], xlabel="tokens a second: plain, and (pale) the best mode")
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=100)
