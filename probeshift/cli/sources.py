"""Arguments and options of the commands that read a table."""

from typing import Annotated

import typer

from probeshift.data.source_parsing import HUB_DATASET_SYNTAX

TABLE_HELP = f"A table (JSON Lines, JSON, CSV, TSV, Excel, Parquet), builtin:NAME or {HUB_DATASET_SYNTAX}."
CONCEPT_TABLE_HELP = (
    "CONCEPT=FILE names the concept, and CONCEPT:DOMAIN=FILE adds FILE to it as the shift domain:DOMAIN."
)

TableArgument = Annotated[str, typer.Argument(metavar="FILE", help=TABLE_HELP)]
ColumnOption = Annotated[
    list[str] | None,
    typer.Option(
        "--column", metavar="ROLE=NAME", help="Map a role to a column, such as text=body. Repeatable."
    ),
]
ShiftOption = Annotated[
    list[str] | None,
    typer.Option(
        "--shift",
        metavar="VALUE=SHIFT",
        help="Map a value of the shift column to a shift, such as imdb=none. Repeatable.",
    ),
]
SheetOption = Annotated[str | None, typer.Option("--sheet", help="The sheet of an Excel workbook.")]
EncodingOption = Annotated[
    str | None,
    typer.Option(
        "--encoding", metavar="NAME", help="The encoding of a text file that is not UTF-8, such as cp1252."
    ),
]
ShiftByLengthOption = Annotated[
    float | None,
    typer.Option(
        "--shift-by-length",
        metavar="FRACTION",
        help="Move this fraction of each class, the longest rows, to the shift length:longer.",
    ),
]
NoHeaderFlag = Annotated[
    bool, typer.Option("--no-header", help="The file has no header: columns are named 1, 2, 3 and so on.")
]
