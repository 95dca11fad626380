"""A table that a program wrote reads back as it was written, or gets a question whose answer gives that reading."""

import csv
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from bert_recipes.errors import UserError
from bert_recipes.readers.files import read_documents
from bert_recipes.readers.options import DELIMITERS, ReadOptions

PARTS = ["word", " and ", "1", ",", ", ", ";", "|", "\t", "\n", '"']
TEXTS = st.lists(
    st.lists(st.sampled_from(PARTS), max_size=6).map(lambda parts: f"{''.join(parts)}é".strip()), max_size=6
)
HEADERS = st.sampled_from([["text"], ["id", "text"], ["text", "id"], ["", "text", "id"]])
TITLES = st.sampled_from([[], [["An export"]], [["Exported", "in May"], []]])


@given(TEXTS, HEADERS, TITLES, st.sampled_from([*DELIMITERS]), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_a_written_table_is_never_read_as_other_texts(texts, header, titles, delimiter, quoting):
    path = Path("a.tsv" if delimiter == "tab" else "a.csv")
    if delimiter == "tab":  # Quoted lines with tabs can be the very bytes of rows with bare quote marks.
        texts = [text.replace("\t", " ") if "\n" in text else text for text in texts]
    rows = [[text if name == "text" else number for name in header] for number, text in enumerate(texts)]
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, delimiter=DELIMITERS[delimiter], quoting=quoting).writerows([*titles, header, *rows])
    assert list(read_documents(path, ReadOptions(quotes="csv"))) == texts
    try:
        assert list(read_documents(path, ReadOptions())) == texts
    except UserError as error:
        assert "--quotes csv" in str(error)
