-- The same join on Pig, which ships its own jars through the distributed cache as well.
DEFINE lookup `env/bin/python mapper.py` CACHE('/data/mapper.py#mapper.py', '/data/products-v1.tsv#products.tsv');
orders = LOAD '/data/orders.tsv';
joined = STREAM orders THROUGH lookup;
STORE joined INTO '$output';
