"""Joins each rating on standard input with its movie's title and a label for its score."""

import sys
from pathlib import Path


def read_table(name: str) -> dict[str, str]:
    """Maps the first field of each line of a side file to its second."""
    rows = (line.split("::") for line in Path(name).read_text(encoding="utf-8").splitlines())
    return {row[0]: row[1] for row in rows}


def main() -> None:
    titles = read_table("movies.dat")
    labels = read_table("labels/en.dat")
    for line in sys.stdin:
        user, movie, score = line.strip().split("::")
        print(user, titles[movie], score, labels[score], sep="\t")


if __name__ == "__main__":
    main()
