"""The subclass of stock `Llama`. With engine/, the only user of upstream's private names."""
