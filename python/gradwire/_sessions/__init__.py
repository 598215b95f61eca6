"""Sessions between a client and a server or a worker. A session outlives any one connection.

`requests` lists what a client can ask, and `exactly_once` has the rules by which each request takes
effect once. The client's side is a `ClientSession` (`client`), and `lifetime` ends those when they
are dropped or the process exits.

On the other side (`main_loop`), the `registry` admits clients, and a thread for each connection
reads its session's requests (`server`). The `RequestQueue` (`request_queue`) runs one at a time,
and training calls also wait for their client's turn (`turns`). A `Service` (`service`) does what
each request asks. `children` starts a server in a child process, and `ssh` reaches a worker on
another machine, where it runs `bridge`.
"""
