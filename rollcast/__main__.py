from rollcast.cli.main import main

main(prog_name="rollcast")
