from cruxlocal.cli.main import run

run()
