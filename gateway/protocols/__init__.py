"""Wire formats that more than one package needs: those of clients, model servers and the native link."""
