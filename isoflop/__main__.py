from isoflop.launch.cli import main

main()
