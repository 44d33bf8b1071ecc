import sys


def main() -> None:
    try:
        from gateway import cli

        cli.main()
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
