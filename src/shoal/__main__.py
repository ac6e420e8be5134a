from shoal.cli import app

app(prog_name="shoal")
