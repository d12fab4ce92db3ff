from optworkers.cli import main

main()
