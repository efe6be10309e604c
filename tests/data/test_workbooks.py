"""Workbooks from openpyxl, XlsxWriter and pandas. The expected texts are those that Excel shows."""

import datetime

import openpyxl
import pandas as pd
import pytest
import xlsxwriter

from tests.data.rows import FLAT, facts, load, outline, refusal, write

DAY, MOMENT = datetime.date(2024, 3, 1), datetime.datetime(2024, 3, 1, 13, 5, 9)
ACCOUNTING = '_("$"* #,##0.00_);_("$"* \\(#,##0.00\\);_("$"* "-"??_);_(@_)'


def by_openpyxl(path, rows, edit=lambda sheet: None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    edit(book.active)
    book.save(path)
    return path


def with_answer(writer, path, value, code="General"):
    if writer == "openpyxl":
        rows = [["question", "answer"], ["Q", value]]
        return by_openpyxl(path, rows, lambda sheet: setattr(sheet["B2"], "number_format", code))
    with xlsxwriter.Workbook(path, {"date_1904": True}) as book:
        sheet = book.add_worksheet()
        sheet.write_row(0, 0, ["question", "answer"])
        sheet.write_row(1, 0, ["Q", value], book.add_format({"num_format": code}))
    return path


def answers(path, **keys):
    return [row.answers[0] for row in load(path, **keys)]


@pytest.mark.parametrize("engine", ["openpyxl", "xlsxwriter"])
@pytest.mark.parametrize("options", [{"index": False}, {"startrow": 3, "startcol": 2}])
def test_a_sheet_gives_the_rows_that_json_does(engine, options, folder):
    pd.DataFrame(FLAT).to_excel(folder / "a.xlsx", engine=engine, **options)
    write(folder / "~$a.xlsx", "Excel's lock file")
    for path in (folder / "a.xlsx", folder):
        assert list(map(outline, load(path))) == facts(folder)
    first = 2 + options.get("startrow", 0)
    assert [row.origin for row in load(folder)] == [f"a.xlsx:{first + n}" for n in range(4)]


@pytest.mark.parametrize("writer", ["openpyxl", "xlsxwriter"])
@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        *((text, "General", text) for text in ("007", "NA", " a, b ", 'a "b"\nc', "1;2")),
        (7.0, "General", "7"),
        (0.1 + 0.2, "General", "0.3"),
        (-1200, "General", "-1200"),
        (4006381333931, "General", "4006381333931"),
        (True, "General", "TRUE"),
        (7, "@", "7"),
        (7, "000", "007"),
        (0, "0", "0"),
        (1.5, "0.00", "1.50"),
        (2.675, "0.00", "2.68"),
        (0.5, "#.0#", ".5"),
        (-0.001, "0.00", "0.00"),
        (0.125, "0.0%", "12.5%"),
        (1234567, "#,##0", "1,234,567"),
        (-1234.5, '#,##0.00\\ "€"', "-1,234.50 €"),
        (-5, "[$£-809]#,##0.00;[Red]\\-[$£-809]#,##0.00", "-£5.00"),
        (-5, ACCOUNTING, "$(5.00)"),
        (0, ACCOUNTING, "$-"),
        (23456789, "00000\\-0000", "02345-6789"),
        (DAY, "dd.mm.yyyy", "01.03.2024"),
        (DAY, "[$-1010409]d/m/yyyy", "1/3/2024"),
        ('["a",\n"a"]', "General", "a"),
        (DAY, "[$-409]ddd, mmmm d, yy;@", "Fri, March 1, 24"),
        (MOMENT, "YYYY-MM-DD HH:MM:SS", "2024-03-01 13:05:09"),
        (MOMENT.replace(microsecond=600_000), "mm:ss", "05:10"),
        (MOMENT.time(), "h:mm AM/PM", "1:05 PM"),
    ],
)
def test_a_cell_gives_the_text_that_excel_shows(writer, value, code, shown, tmp_path):
    assert answers(with_answer(writer, tmp_path / "a.xlsx", value, code)) == [shown]


@pytest.mark.parametrize("writer", ["openpyxl", "xlsxwriter"])
@pytest.mark.parametrize(
    ("value", "code", "message"),
    [
        ("=1+1", "General", "has a formula and no result"),
        (DAY, "mm-dd-yy", "has a date format that each computer shows in its own way"),
        (DAY, "[$-407]d. mmmm yyyy", "has the format"),
        (DAY, "[$-107041E]d/m/yyyy", "has the format"),
        (DAY, "[$-th-TH,107]d/m/yyyy", "has the format"),
        (12, "[$-2000401]0", "has the format"),
        (MOMENT, "[$-412]AM/PM h:mm", "has the format"),
        (1.5, "# ?/?", "has the format"),
        (1500, "0.00E+00", "has the format"),
        (1500, "0,", "has the format"),
        (1500, '[>1000]"many";0', "has the format"),
        (1.25, "[h]:mm", "holds a duration"),
    ],
)
def test_a_cell_whose_text_is_unclear_is_refused_if_it_is_read(
    writer, value, code, message, tmp_path
):
    path = with_answer(writer, tmp_path / "a.xlsx", value, code)
    assert f"cell B2 {message}" in refusal(path)


def test_a_japanese_date_is_not_taken_for_its_serial_number(tmp_path):
    path = with_answer("xlsxwriter", tmp_path / "a.xlsx", DAY, 31)
    assert "cell B2 has a regional format" in refusal(path)


def test_an_unclear_cell_matters_only_in_a_column_that_is_read(tmp_path):
    rows = [["question", "answer", "checked"], ["Q", "A", "#N/A"], ["Q", "#N/A", "yes"]]
    path = by_openpyxl(tmp_path / "a.xlsx", rows)
    assert "a.xlsx:3: cell B3 shows the error #N/A" in refusal(path)
    assert answers(path, bad_rows="skip") == ["A"]


def test_a_formula_gives_its_stored_result(tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column(0, 0, ["question", "Q", "Q", "Q"])
        sheet.write_column(0, 1, ["answer", "a\r\nb"])
        sheet.write_formula("B3", "=1+1", value=2)
        sheet.write_formula("B4", '="a"&"b"', value="ab")
    assert answers(tmp_path / "a.xlsx") == ["a\nb", "2", "ab"]


def test_a_merged_cell_belongs_to_each_of_its_rows(folder):
    rows = [["Labels"], [*FLAT[0]], [*FLAT[0].values()], [None, *[*FLAT[2].values()][1:]]]

    def merge(sheet):
        sheet.merge_cells("A1:C1")
        sheet.merge_cells("A3:A4")

    dataset = load(by_openpyxl(folder / "a.xlsx", rows, merge))
    assert list(map(outline, dataset)) == facts(folder)[::2]


def test_several_sheets_need_a_choice(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx", engine="openpyxl") as writer:
        for name in ("Old", "New", "Lists"):
            pd.DataFrame([{"question": "Q", "answer": name}]).to_excel(writer, sheet_name=name)
        writer.book.create_sheet("Empty")
        writer.book["Lists"].sheet_state = "hidden"
    assert "has the sheets Old, New. Choose one with data.subset" in refusal(path)
    assert "has the sheets" in refusal(path, subset="Newer")
    assert [answers(path, subset=name) for name in ("New", "Old")] == [["New"], ["Old"]]


def test_a_picture_in_a_sheet_is_not_passed_over(folder):
    rows, picture = [["question", "answer"], ["Q", "A"]], str(folder / "img/dog.jpg")
    path = by_openpyxl(
        folder / "a.xlsx", rows, lambda s: s.add_image(openpyxl.drawing.image.Image(picture), "C2")
    )
    assert "holds pictures" in refusal(path)


def test_beside_other_labels_a_workbook_is_not_read(folder):
    by_openpyxl(folder / "report.xlsx", [["question", "answer"], ["Q", "Report"]])
    write(folder / "img/dog.txt", "Caption")
    assert answers(folder, bad_rows="skip") == ["Caption"]
    write(folder / "a.jsonl", FLAT)
    assert len(answers(folder)) == len(FLAT)
