"""The command, with a killed gateway's bills due after seconds instead of half a minute."""

from gateway.__main__ import main
from gateway.calls import call
from gateway.reporting import webhooks

SHORTER = [(call, "CHECKPOINT_S", 1), (webhooks, "LEASE_S", 10), (webhooks, "SETTLE_S", 5)]

if __name__ == "__main__":
    for change in SHORTER:
        setattr(*change)
    main()
