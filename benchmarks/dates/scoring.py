"""Scores of replies about dates, from one model or from a cascade of two."""

from statistics import fmean

from benchmarks.accuracy import Results


def scores_of(replies: Results) -> dict[str, float]:
    """Letter case does not count."""
    pairs = [(row["answer"].lower(), row["reply"].lower()) for row in replies["rows"]]
    return {
        "exact": fmean(date == reply for date, reply in pairs),
        "held": fmean(date in reply for date, reply in pairs),
        "flops": replies["flops"],
    }


def threshold_within(budget: float, first: Results, fallback_flops: float) -> float:
    """The highest at which the cascade's FLOPs per image stay within `budget`."""
    confidences = sorted(row["confidence"] for row in first["rows"])
    share = max(budget - first["flops"], 0) / fallback_flops
    return float(confidences[int(share * len(confidences))])


def cascade(first: Results, fallback: Results, threshold: float) -> Results:
    sent = [row["confidence"] < threshold for row in first["rows"]]
    rows = [(fallback if is_sent else first)["rows"][at] for at, is_sent in enumerate(sent)]
    return {"rows": rows, "flops": first["flops"] + fmean(sent) * fallback["flops"]}
