"""Reruns the benchmarks, and writes their tables into the manual and their headlines into the README.

python -m benchmarks [NAME ...]

A name is that of a table, such as `speed.beside_loops`, or of a module, for all of its tables. With no name, all are
run. A page holds the figures of one machine, so on another machine some of the tables are only printed.
"""

import argparse

from benchmarks import headlines, pages, runner


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*")
    asked = parser.parse_args().names
    known = pages.table_names()
    tables = []
    for name in asked:
        matches = [table for table in known if name in (table, table.partition(".")[0])]
        if not matches:
            parser.error(f"There is no table {name!r}. The tables are {', '.join(known)}.")
        tables += matches

    machine = runner.machine()
    if not asked and machine != pages.read("machine"):
        for table in known:
            pages.write(table, "")
        pages.write("machine", machine)
    is_written = machine == pages.read("machine")

    failed = []
    for table, rows in runner.measured(tables or known):
        if rows is None:
            failed.append(table)
            continue
        print(f"\n{table}\n\n{pages.as_table(rows)}\n", flush=True)
        if is_written:
            pages.write(table, pages.as_table(rows))
    print(machine)
    if not is_written:
        print("The manual's figures are from another machine, so nothing was written. To replace them, give no name.")
    elif all(map(pages.read, headlines.TABLES)):
        pages.write("headlines", headlines.text())
    if failed:
        raise SystemExit(f"These benchmarks failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
