from racktel.cli.main import main

main(prog_name="racktel")
