"""The timings of everything.py as Markdown. `costs[feature, route]` lists a cost for each size."""

WORST = 10
NEGLIGIBLE_SECONDS = 0.2
ROUTES = {"cli": "Command", "python": "Python", "http": "HTTP", "peer": "Peer"}


def report(features, costs, counts, clock):
    seconds = {key: [max(getattr(cost, clock), 1e-3) for cost in each] for key, each in costs.items()}
    header = ["Feature", "Largest input", *ROUTES.values(), "Python ÷ peer", "Growth", "Peak MB", "The peer"]
    rows = [_row(feature, seconds, costs, counts) for feature in features]
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    gaps = sorted((gap for feature in features for gap in _gaps(feature, seconds)), reverse=True)
    lines += ["", "The worst gaps, by the seconds that they cost on the largest input:", ""]
    lines += [f"{rank}. {text}: {lost:.1f} s" for rank, (lost, text) in enumerate(gaps[:WORST], 1)]
    return "\n".join(lines)


def _row(feature, seconds, costs, counts):
    name, ours = feature.name, seconds[feature.name, "python"]
    peer = seconds.get((name, "peer"))
    return [
        name,
        f"{counts[feature.unit]:,} {feature.unit}",
        *(", ".join(map(_short, seconds.get((name, route), []))) for route in ROUTES),
        _short(ours[-1] / peer[-1]) if peer else "",
        _short(ours[-1] / ours[-2]),
        ", ".join(f"{costs[name, r][-1].megabytes:.0f}" if (name, r) in costs else "-" for r in ROUTES),
        feature.peer[0] if feature.peer else "no peer",
    ]


def _gaps(feature, seconds):
    *_, large, largest = seconds[feature.name, "python"]
    last = {route: each[-1] for (name, route), each in seconds.items() if name == feature.name}
    comparisons = [
        (largest, last.get("peer"), "takes {} times as long as its peer"),
        (largest, 10 * large, "takes {} times as long a row as on a tenth of the input"),
        (last.get("cli"), largest, "takes {} times as long as a command as in Python"),
        (last.get("http"), largest, "takes {} times as long over HTTP as in Python"),
    ]
    for taken, mark, text in comparisons:
        if taken and mark and taken - mark > NEGLIGIBLE_SECONDS:
            yield taken - mark, f"`{feature.name}` {text.format(_short(taken / mark))}"


def _short(value):
    return f"{value:.0f}" if value >= 9.95 else f"{value:.1f}" if value >= 0.995 else f"{value:.2g}"
