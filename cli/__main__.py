from normalworld.cli.main import main

main()
