"""Joins the orders on stdin with `products.tsv`. It fails under any Python but the shipped one."""

import os
import sqlite3
import sys

assert os.path.samefile(sys.prefix, "env"), sys.prefix
products = sqlite3.connect(":memory:")
products.execute("create table products (id, name)")
with open("products.tsv") as table:
    products.executemany("insert into products values (?, ?)", map(str.split, table))
for order, product in map(str.split, sys.stdin):
    (name,) = products.execute("select name from products where id = ?", [product]).fetchone()
    print(order, name.upper(), sep="\t")
