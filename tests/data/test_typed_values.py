"""Values in a DataFrame or in Arrow are trained on as the text that their owner sees."""

import json

import numpy as np
import pandas as pd
import pytest

from tests.data.rows import load, write
from tiletune.api.inputs import saved_rows
from tiletune.config.schema import DataConfig
from tiletune.data.dataset import open_dataset
from tiletune.migrations.files_v1 import keep_files

BOX = np.array([0.1, 0.7], np.float32)


def answers(frame, folder):
    path = saved_rows("data.path", frame.assign(question="Q"), folder, folder / "run")
    return [row.answers[0] for row in open_dataset(DataConfig(path, bad_rows="skip"))]


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.to_datetime(["2031-02-03", None]), ["2031-02-03"]),
        (pd.to_datetime(["2031-02-03 04:05", None]), ["2031-02-03 04:05:00"]),
        (np.array([0.1, 19.99], np.float32), ["0.1", "19.99"]),
        (pd.array([0.1, None], "Float32"), ["0.1"]),
        ([3, None, 12], ["3", "12"]),
        (pd.array([2**60 + 1, None], "Int64"), [str(2**60 + 1)]),
        ([3.0, 4.0], ["3.0", "4.0"]),
        ([3.5, None, 4], ["3.5", "4.0"]),
        ([BOX], ["[0.1, 0.7]"]),
    ],
)
def test_a_frames_cells_are_what_was_put_in_and_a_gap_is_no_answer(column, expected, tmp_path):
    assert answers(pd.DataFrame({"answer": column}), tmp_path) == expected


def test_a_run_of_version_1_goes_on_with_the_values_that_it_had(tmp_path):
    write(tmp_path / "run/run.json", json.dumps({"format_version": 1, "identity": {}}))
    assert answers(pd.DataFrame({"answer": [3, None]}), tmp_path) == ["3.0"]


def test_float32_in_parquet_is_written_as_numpy_writes_it(tmp_path):
    frame = pd.DataFrame({"question": "Q", "answer": [{"box": BOX, "sum": BOX[0]}]})
    frame.to_parquet(tmp_path / "a.parquet")
    assert load(tmp_path / "a.parquet")[0].answers == ('{"box": [0.1, 0.7], "sum": 0.1}',)
    keep_files(old := DataConfig(str(tmp_path / "a.parquet")))
    assert str(float(BOX[0])) in open_dataset(old)[0].answers[0]
