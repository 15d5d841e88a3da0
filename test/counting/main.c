/* One thread, one epoll set, and a queue of replies that are waiting out the latency. */
#include <err.h>
#include <errno.h>
#include <malloc.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/queue.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include "counting.h"

#define NS_PER_SECOND INT64_C(1000000000)
#define MAX_EVENTS 64
#define TLS_HANDSHAKE 0x16

typedef struct Delayed
{
	STAILQ_ENTRY(Delayed) link;
	int64_t due;
	Connection *connection; /* NULL once it has closed */
	Reply reply;
} Delayed;

/* Every reply waits equally long, so the first in the queue is always due first. */
static STAILQ_HEAD(, Delayed) delayed = STAILQ_HEAD_INITIALIZER(delayed);
static int64_t latency_ns;
static int epoll;
static SSL_CTX *tls_settings;

static int64_t
now_ns(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec * NS_PER_SECOND + now.tv_nsec;
}

static void
watch(int operation, Connection *connection, uint32_t events)
{
	struct epoll_event event = {.events = events, .data.ptr = connection};

	if (epoll_ctl(epoll, operation, connection->socket, &event) != 0)
		err(1, "could not watch a socket");
}

static void
listen_on(Connection *listener, const char *port)
{
	struct sockaddr_in address = {.sin_family = AF_INET,
								  .sin_port = htons(atoi(port)),
								  .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
	int on = 1;

	/* Accepted sockets inherit TCP_NODELAY. */
	listener->socket = socket(AF_INET, SOCK_STREAM | SOCK_NONBLOCK, 0);
	if (setsockopt(listener->socket, SOL_SOCKET, SO_REUSEADDR, &on, sizeof(on)) != 0 ||
		setsockopt(listener->socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof(on)) != 0 ||
		bind(listener->socket, (struct sockaddr *) &address, sizeof(address)) != 0 ||
		listen(listener->socket, SOMAXCONN) != 0)
		err(1, "could not listen on port %s", port);
	watch(EPOLL_CTL_ADD, listener, EPOLLIN);
}

static void
accept_connection(const Connection *listener)
{
	int accepted = accept4(listener->socket, NULL, NULL, SOCK_NONBLOCK);
	Connection *connection;

	if (accepted < 0)
		return;
	connection = allocate(sizeof(Connection));
	connection->socket = accepted;
	connection->protocol = listener->protocol;
	connection->protocol->open(connection);
	watch(EPOLL_CTL_ADD, connection, EPOLLIN);
}

static void
close_connection(Connection *connection)
{
	for (Delayed *each = STAILQ_FIRST(&delayed); each != NULL; each = STAILQ_NEXT(each, link))
	{
		if (each->connection == connection)
			each->connection = NULL;
	}
	connection->protocol->close(connection);
	SSL_free(connection->tls);
	close(connection->socket);
	buffer_free(&connection->output);
	free(connection);
}

/* The result of SSL_read() or SSL_write(), as recv() and send() would give it. */
static ssize_t
socket_result(const Connection *connection, int result)
{
	int error = SSL_get_error(connection->tls, result);

	errno = error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE ? EAGAIN : EPROTO;
	return result > 0 ? result : -1;
}

static bool
flush(Connection *connection)
{
	Buffer *output = &connection->output;

	if (output->length > 0)
	{
		ssize_t sent = connection->tls != NULL
						   ? socket_result(connection, SSL_write(connection->tls, output->data,
																 (int) output->length))
						   : send(connection->socket, output->data, output->length, 0);

		if (sent < 0 && errno != EAGAIN)
			return false;
		if (sent > 0)
			buffer_consume(output, sent);
		if (output->length == 0 && connection->protocol->refill != NULL &&
			!connection->protocol->refill(connection))
			return false;
	}
	if (connection->awaits_room != (output->length > 0))
	{
		connection->awaits_room = output->length > 0;
		watch(EPOLL_CTL_MOD, connection, connection->awaits_room ? EPOLLIN | EPOLLOUT : EPOLLIN);
	}
	return true;
}

static bool
receive(Connection *connection)
{
	static uint8_t input[256 * 1024];
	ssize_t length;

	if (!connection->has_begun && tls_settings != NULL &&
		recv(connection->socket, input, 1, MSG_PEEK) == 1 && input[0] == TLS_HANDSHAKE)
	{
		connection->tls = SSL_new(tls_settings);
		SSL_set_fd(connection->tls, connection->socket);
		SSL_set_accept_state(connection->tls);
	}
	connection->has_begun = true;
	length = connection->tls != NULL
				 ? socket_result(connection, SSL_read(connection->tls, input, sizeof(input)))
				 : recv(connection->socket, input, sizeof(input), 0);
	if (length <= 0)
		return length < 0 && errno == EAGAIN;
	return connection->protocol->receive(connection, (Slice){input, length});
}

void
reply_later(Connection *connection, Reply reply)
{
	Delayed *entry = allocate(sizeof(Delayed));

	entry->due = now_ns() + latency_ns;
	entry->connection = connection;
	entry->reply = reply;
	STAILQ_INSERT_TAIL(&delayed, entry, link);
}

/* Delivers what is due, and sets the timer for what is not. */
static void
deliver_replies(int timer)
{
	Delayed *first;

	while ((first = STAILQ_FIRST(&delayed)) != NULL && first->due <= now_ns())
	{
		Connection *connection = first->connection;

		STAILQ_REMOVE_HEAD(&delayed, link);
		if (connection != NULL &&
			!(connection->protocol->deliver(connection, &first->reply) && flush(connection)))
			close_connection(connection);
		buffer_free(&first->reply.bytes);
		free(first);
	}
	if (first != NULL)
	{
		struct itimerspec due = {
			.it_value = {first->due / NS_PER_SECOND, first->due % NS_PER_SECOND}};

		timerfd_settime(timer, TFD_TIMER_ABSTIME, &due, NULL);
	}
}

static int
choose_protocol(SSL *tls, const unsigned char **chosen, unsigned char *length,
				const unsigned char *offered, unsigned offered_length, void *argument)
{
	/* gRPC offers only HTTP/2; others get HTTP/1.1 by our silence. */
	*chosen = (const unsigned char *) "h2";
	*length = 2;
	return memmem(offered, offered_length, "http/1.1", 8) ? SSL_TLSEXT_ERR_NOACK
														  : SSL_TLSEXT_ERR_OK;
}

static void
allow_tls(const char *file)
{
	tls_settings = SSL_CTX_new(TLS_server_method());
	if (SSL_CTX_use_certificate_chain_file(tls_settings, file) != 1 ||
		SSL_CTX_use_PrivateKey_file(tls_settings, file, SSL_FILETYPE_PEM) != 1)
		errx(1, "could not read a key and its certificate from %s", file);
	SSL_CTX_set_mode(tls_settings,
					 SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER);
	SSL_CTX_set_alpn_select_cb(tls_settings, choose_protocol, NULL);
}

int
main(int argc, char **argv)
{
	Connection http_listener = {.protocol = &http_protocol};
	Connection grpc_listener = {.protocol = &grpc_protocol};
	Connection timer = {.socket = timerfd_create(CLOCK_MONOTONIC, TFD_NONBLOCK)};

	if (argc != 4 && argc != 5)
		errx(2, "usage: counting HTTP_PORT GRPC_PORT LATENCY_MS [CERTIFICATE]");
	if (argc == 5)
		allow_tls(argv[4]);
	(void) signal(SIGPIPE, SIG_IGN);
	latency_ns = (int64_t) (atof(argv[3]) * 1e6);

	/* Fresh pages for every large request would cost more than counting its rows. */
	mallopt(M_MMAP_THRESHOLD, 32 << 20);
	mallopt(M_TRIM_THRESHOLD, 512 << 20);

	epoll = epoll_create1(0);
	watch(EPOLL_CTL_ADD, &timer, EPOLLIN | EPOLLET);
	listen_on(&http_listener, argv[1]);
	listen_on(&grpc_listener, argv[2]);

	for (;;)
	{
		struct epoll_event events[MAX_EVENTS];
		int count = epoll_wait(epoll, events, MAX_EVENTS, -1);

		for (int i = 0; i < count; i++)
		{
			Connection *ready = events[i].data.ptr;

			if (ready == &http_listener || ready == &grpc_listener)
				accept_connection(ready);
			else if (ready != &timer && !(receive(ready) && flush(ready)))
				close_connection(ready);
		}
		deliver_replies(timer.socket);
	}
}
