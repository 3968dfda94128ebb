from fastforget.cli import app

app(prog_name="fastforget")
