from metalocus.cli import main

main()
