"""Arrays, pools, interchange with other libraries, strided walks and transfers."""
