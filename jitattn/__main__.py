from jitattn.cli import main

main()
