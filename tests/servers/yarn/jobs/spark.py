"""The same join on Spark: spark.py ORDERS OUTPUT. It prints where the executors' Python really is."""

import os
import sys

from pyspark import SparkContext


def join(lines):
    with open("products.tsv") as table:
        products = dict(map(str.split, table))
    return [f"{order}\t{products[product].upper()}" for order, product in map(str.split, lines)]


with SparkContext() as spark:
    orders = spark.textFile(sys.argv[1], 1)
    orders.mapPartitions(join).saveAsTextFile(sys.argv[2])
    print(orders.map(lambda _: os.path.realpath(sys.prefix)).first())
