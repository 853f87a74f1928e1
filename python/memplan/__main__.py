from memplan._cli.main import main

main()
