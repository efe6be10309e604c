"""Turns scored replies into an evaluation's scores, files and printed tables."""

from collections import defaultdict
from itertools import chain
from pathlib import Path
from typing import Any

from checkpoint.run_layout import RECORD
from tiletune.builder.defaults import run_behind
from tiletune.config.schema import Config
from tiletune.data.column_values import column_values
from tiletune.data.dataset import Dataset
from tiletune.data.processor import Processor
from tiletune.display import Display
from tiletune.distributed.collectives import from_rank_zero
from tiletune.distributed.heartbeat import set_stage
from tiletune.errors import UserError
from tiletune.inference.custom_metric import CustomMetric
from tiletune.inference.evaluate.report import Page
from tiletune.inference.evaluate.results import (
    Scores,
    claim_output,
    score_notices,
    score_tables,
    write_results,
)
from tiletune.inference.evaluate.scorer import Tally, up_to_turn
from tiletune.inference.inputs import gflop_per_image, trained_among
from tiletune.inference.metrics import is_custom, mean_scores
from tiletune.inference.records import PREDICTIONS, Record, image_path, with_results
from tiletune.migrations.run_v1 import read_record

# Results that only some replies have. A column of the same name must not pass for one.
_OPTIONAL_RESULTS = ("max_pixels", "json_valid", "fields", "confidence", "looped")
_PRINTED_ROWS = 40  # per table. The report has all of them


class Summary:
    def __init__(
        self, config: Config, dataset: Dataset, group_by: str | None, metric: CustomMetric | None
    ) -> None:
        """Collective. Checks the column, the metric and output_dir, before any weights load."""
        self._data, self._dataset = config.data, dataset
        self._group_by, self._metric = group_by, metric
        self._output, self._rows = Path(config.output_dir).expanduser(), dataset.distinct()
        self._run = run_behind(config) if config.checkpoint.path else None
        self._groups: dict[int, str] = {}
        if group_by:
            values = column_values(dataset, self._rows, group_by, "--group-by")
            self._groups = {row: values.get(row, "(none)") for row in self._rows}
        if metric:
            metric.check(dataset[0].answers)
        from_rank_zero(self._claim_output)
        self.scores: list[Scores] = []
        self._predictions: list[Record] = []
        self._page, self._answers_past_limit = Page(), 0

    def add(
        self, tally: Tally, settings: dict[str, Any], processor: Processor | None = None
    ) -> None:
        """Collective. Add the replies at one resolution, and write all results so far."""
        failure = None
        if self._metric:
            try:
                scored = self._metric.scored(list(tally.replies.values()))
                tally.replies = dict(zip(tally.replies, scored, strict=True))
            except UserError as error:  # the replies were costly, so they are written first
                failure = error
        data = {"data.path": self._data.path, "data.split": self._data.split}
        settings = settings | data | {"fingerprint": self._dataset.fingerprint}
        self.scores.append(self._scores(tally, settings, processor))
        self._answers_past_limit += tally.answers_past_limit
        set_stage("writing the report")
        from_rank_zero(lambda: self._write(tally, processor))
        if failure:
            raise UserError(
                f"{failure} The replies are in {self._output / PREDICTIONS}, and --predictions "
                "scores them again without the model."
            ) from failure

    def show(self, display: Display) -> None:
        for header, rows in score_tables(self.scores, self._group_by):
            display.table(header, rows[:_PRINTED_ROWS])
            more = len(rows) - _PRINTED_ROWS
            display.say(f" and {more:,} more\n" if more > 0 else "")
        for notice in score_notices(self.scores, self._answers_past_limit):
            display.say(notice)

    def _claim_output(self) -> None:
        output = self._output
        if (output / RECORD).exists() and output.resolve() != self._run:
            raise UserError(
                f"output_dir is the run {output}, and checkpoint.path is not its model. To score "
                f"the run, give checkpoint.path={output}. For the other model, choose another "
                "output_dir."
            )
        claim_output(output)

    def _scores(
        self, tally: Tally, settings: dict[str, Any], processor: Processor | None
    ) -> Scores:
        dataset, replies = self._dataset, list(tally.replies.values())
        by_group = defaultdict(list)
        for (row, _), reply in tally.replies.items() if self._groups else ():
            by_group[self._groups[row]].append(reply)
        groups = {name: {"replies": len(own), **mean_scores(own)} for name, own in by_group.items()}
        means, scored = mean_scores(replies), len({row for row, _ in tally.replies})
        custom = {name: means.pop(name) for name in list(means) if is_custom(name)}
        return Scores(
            tile_size=settings.get("model.tile_size"),
            max_pixels=settings.get("model.max_pixels"),
            samples=scored,
            skipped=len(self._rows) + dataset.skipped - scored,
            loss=tally.loss / tally.tokens if tally.tokens else None,
            custom=custom,
            replies=len(replies),
            turns_left_out=tally.turns_left_out,
            cut_replies=sum(reply["cut"] for reply in replies),
            looped_replies=sum(reply.get("looped", False) for reply in replies),
            too_long=tally.too_long,
            trained_on=_trained_on(tally, dataset, self._run) if self._run else None,
            gflop_per_image=gflop_per_image(dataset, self._rows, processor) if processor else None,
            settings=settings,
            groups=groups or None,
            **means,
        )

    def _write(self, tally: Tally, processor: Processor | None) -> None:
        latest = self.scores[-1]
        records = [self._record(*place, reply) for place, reply in tally.replies.items()]
        self._predictions += records
        groups = [self._groups.get(row) for row, _ in tally.replies]
        self._page.add(records, groups, processor, list(latest.custom))
        tables = score_tables(self.scores, self._group_by)
        notices = score_notices(self.scores, self._answers_past_limit)
        report = self._page.html(latest.settings, tables, notices, self._group_by)
        write_results(self._output, self._predictions, self.scores, report)

    def _record(self, row: int, turn: int, reply: dict[str, Any]) -> Record:
        conversation = up_to_turn(self._dataset[row], turn)
        tile_size, max_pixels = self.scores[-1].resolution
        limit = {"max_pixels": max_pixels} if max_pixels else {}
        first = {"tile_size": tile_size, **limit, "row": conversation.origin}
        results = {
            **first,
            "turn": sum(earlier.role == "assistant" for earlier in conversation.turns),
            "images": [image_path(image, self._output) for image in conversation.prompt().images],
            **reply,
        }
        cells = self._dataset.cells(row)
        return first | with_results(conversation, cells, results, _OPTIONAL_RESULTS)


def _trained_on(tally: Tally, dataset: Dataset, run: Path) -> int:
    """How many of the scored rows show an image that the run trained on."""
    trained = trained_among(run, chain.from_iterable(tally.images.values()))
    # Where a row or the run has no images to compare, the row counts if the dataset is the run's.
    is_same = (read_record(run) or {}).get("identity", {}).get("dataset") == dataset.fingerprint
    return sum(
        not trained.isdisjoint(images) if images and trained else is_same
        for images in tally.images.values()
    )
