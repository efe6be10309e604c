"""A task of Label Studio's JSON export as a flat row, with a column for each control."""

from typing import Any

from tiletune.data.conversation import RowProblem
from tiletune.data.formats.image_finder import looks_like_image

_TEXT_FIELDS = {"textarea": "text", "choices": "choices", "number": "number", "rating": "rating"}


def flattened(task: dict[str, Any]) -> dict[str, Any]:
    if not (isinstance(task.get("annotations"), list) and isinstance(task.get("data"), dict)):
        return task  # a row of another format
    annotations = (one for one in task["annotations"] if isinstance(one, dict))
    submitted = [one for one in annotations if not one.get("was_cancelled")]
    submitted = [a for a in submitted if a.get("ground_truth")] or submitted
    results = [found for annotation in submitted if (found := _results(annotation))]
    if not results:
        raise RowProblem("the task has no submitted annotation. Export only annotated tasks")
    if any(result != results[0] for result in results):
        raise RowProblem("the task's annotations differ. Keep one, or mark one as ground truth")
    row = dict(task["data"])
    images = [name for name, cell in row.items() if looks_like_image(cell)]
    if len(images) == 1 and "image" not in row:  # the templates call it captioning, ocr and so on
        row["image"] = row.pop(images[0])
    return row | results[0]


def _results(annotation: dict[str, Any]) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    results = annotation.get("result")
    for result in results if isinstance(results, list) else ():
        fields = result if isinstance(result, dict) else {}
        kind, name, value = str(fields.get("type")), fields.get("from_name"), fields.get("value")
        if kind not in _TEXT_FIELDS or not isinstance(value, dict) or value.get("x") is not None:
            raise RowProblem(
                f"the task has a result of type {kind!r:.40}, or one for a region. Only text, "
                "choices and numbers for the whole image are read. Write the answer as text"
            )
        entries = value.get(_TEXT_FIELDS[kind])
        if isinstance(entries, list):
            entries = (", " if kind == "choices" else "\n").join(map(str, entries))
        columns[str(name)] = entries
    return columns
