from isoflop.cli.main import main

main()
