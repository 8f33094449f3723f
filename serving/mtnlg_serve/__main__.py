from mtnlg_serve.cli import main

main()
