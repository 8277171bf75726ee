// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * Uses /dev/pacer0 rightly and wrongly, and checks each answer. It runs in the
 * test machine, against a server that echoes in a steady class.
 *
 *   probe calls PORT < KEY
 *   probe unbind PORT SLOT < KEY
 *   probe exits PORT < KEY	# here the server reports how each stream ended
 *   probe info
 */
#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "pacer.h"

#define PATIENCE_MS 30000
#define NOBODY 65534

#define CHECK(holds) ((holds) ? (void)0 : err(1, "line %d: %s", __LINE__, #holds))
#define FAILS(call, code) CHECK((call) == -1 && errno == (code))

/* Unmapped, and in the kernel. The compiler must not see through them. */
static void *volatile bad[] = { (void *)8, (void *)-4096L };

/* The host's loopback, as the shaping VM sees it. */
static struct pacer_dial server = {
	.server.ip = { [10] = 255, 255, 10, 0, 2, 2 },
	.class_name = { "default" },
};

static int open_device(void)
{
	int fd = open("/dev/pacer0", O_RDWR);

	CHECK(fd >= 0);
	return fd;
}

static int await(int fd, short events)
{
	struct pollfd entry = { .fd = fd, .events = events };

	CHECK(poll(&entry, 1, PATIENCE_MS) == 1);
	return entry.revents;
}

static void reap(pid_t child)
{
	int status;

	CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static int dial(void)
{
	int tunnel = open_device();

	CHECK(ioctl(tunnel, PACER_IOC_DIAL, &server) == 0);
	CHECK(await(tunnel, POLLOUT) == POLLOUT);
	return tunnel;
}

static void bad_arguments(void)
{
	static const unsigned long pointing[] = { PACER_IOC_INFO, PACER_IOC_CONFIGURE, PACER_IOC_DIAL,
		PACER_IOC_INDICATE, PACER_IOC_FAILURE, PACER_IOC_COUNTERS, PACER_IOC_TRACE, PACER_IOC_READ_TRACE };
	struct pacer_class zeros = { 0 };
	struct pacer_configuration config = { .classes = 8, .class_count = 1 };
	struct pacer_dial nameless = { 0 };
	__u64 huge = -1, noise[64];
	int fd = open_device(), other = open_device();
	char byte;

	for (size_t i = 0; i < sizeof(pointing) / sizeof(*pointing); i++) {
		FAILS(ioctl(fd, pointing[i], bad[0]), EFAULT);
		FAILS(ioctl(fd, pointing[i], bad[1]), EFAULT);
	}
	FAILS(ioctl(fd, _IO(PACER_IOC_TYPE, 99)), ENOTTY);
	FAILS(ioctl(fd, _IOR(PACER_IOC_TYPE, 1, char), &byte), ENOTTY);
	FAILS(ioctl(fd, PACER_IOC_CONFIGURE, &config), EFAULT);
	config.classes = (uintptr_t)&zeros;
	FAILS(ioctl(fd, PACER_IOC_CONFIGURE, &config), EINVAL);
	config.class_count = huge;
	FAILS(ioctl(fd, PACER_IOC_CONFIGURE, &config), E2BIG);
	FAILS(ioctl(fd, PACER_IOC_DIAL, &nameless), EINVAL);
	FAILS(ioctl(fd, PACER_IOC_TRACE, &huge), EINVAL);
	FAILS(ioctl(fd, PACER_IOC_ACCEPT, 0), EINVAL);
	FAILS(ioctl(fd, PACER_IOC_CONNECT, 0), EINVAL);
	FAILS(ioctl(fd, PACER_IOC_SHUTDOWN), ENOTCONN);
	FAILS(read(fd, &byte, 1), ENOTCONN);
	FAILS(write(fd, "", 1), ENOTCONN);
	FAILS(lseek(fd, 0, SEEK_SET), ESPIPE);

	CHECK(ioctl(fd, PACER_IOC_LISTEN) == 0 && fcntl(fd, F_SETFL, O_NONBLOCK) == 0);
	FAILS(ioctl(other, PACER_IOC_LISTEN), EADDRINUSE);
	FAILS(ioctl(fd, PACER_IOC_DIAL, &server), EISCONN);
	FAILS(ioctl(fd, PACER_IOC_ACCEPT, O_APPEND), EINVAL);
	FAILS(ioctl(fd, PACER_IOC_ACCEPT, 0), EAGAIN);

	/* Seeded noise for every request that reads its argument: any answer but a crash will do. */
	srandom(1);
	for (int round = 0; round < 200; round++) {
		for (size_t i = 0; i < sizeof(noise) / sizeof(*noise); i++)
			noise[i] = (__u64)random() << (random() % 40);
		CHECK(ioctl(fd, pointing[round % 8], noise) >= -1);
	}
	close(fd);
	close(other);
}

static void unprivileged(void)
{
	static const unsigned long guarded[] = { PACER_IOC_CONFIGURE, PACER_IOC_DIAL, PACER_IOC_NOTICE,
		PACER_IOC_TRACE, PACER_IOC_READ_TRACE, PACER_IOC_POLICY, PACER_IOC_REFUSALS,
		PACER_CONFIGURE, PACER_DIAL, PACER_NOTICE, PACER_TRACE, PACER_READ_TRACE };
	__u64 words[64] = { 0 };
	int fd = open_device();
	pid_t child = fork();

	if (child == 0) {
		CHECK(setuid(NOBODY) == 0);
		for (size_t i = 0; i < sizeof(guarded) / sizeof(*guarded); i++)
			FAILS(ioctl(fd, guarded[i], words), EPERM);
		CHECK(ioctl(fd, PACER_IOC_INFO, words) == 0);
		exit(0);
	}
	reap(child);
	close(fd);
}

/* Blocking calls, faults that lose nothing, half-close, and the trace. */
static void blocking(int tunnel)
{
	struct pacer_record records[16] = { 0 };
	struct pacer_records room = { (uintptr_t)records, 16 };
	struct pacer_name name = { "none" };
	struct pacer_tunnel info;
	__u64 capacity = 16;
	char echo[8];
	int flow;

	CHECK(ioctl(tunnel, PACER_IOC_TRACE, &capacity) == 0);
	FAILS(ioctl(tunnel, PACER_IOC_LEASE_GRID, &(__u64){ -1 }), EINVAL);
	CHECK(ioctl(tunnel, PACER_IOC_LEASE_GRID, &(__u64){ 1000000 }) == 0);
	flow = ioctl(tunnel, PACER_IOC_CONNECT, O_CLOEXEC);
	FAILS(ioctl(flow, PACER_IOC_LEASE_GRID, &(__u64){ 0 }), EINVAL);
	CHECK(flow >= 0 && fcntl(flow, F_GETFD) == FD_CLOEXEC);
	CHECK(ioctl(flow, PACER_IOC_TUNNEL, &info) == 0 && info.peer.port == server.server.port);
	CHECK(info.traffic_class.flags == PACER_CLASS_STEADY);
	FAILS(ioctl(flow, PACER_IOC_INDICATE, &name), ENOENT);
	FAILS(write(flow, bad[0], 5), EFAULT);
	CHECK(write(flow, "hello", 5) == 5 && ioctl(flow, PACER_IOC_DRAIN) == 0);
	FAILS(read(flow, bad[0], 5), EFAULT);
	CHECK(ioctl(flow, PACER_IOC_SHUTDOWN) == 0);
	FAILS(write(flow, "!", 1), EPIPE);
	CHECK(read(flow, echo, sizeof(echo)) == 5 && memcmp(echo, "hello", 5) == 0);
	CHECK(read(flow, echo, sizeof(echo)) == 0);
	CHECK(await(flow, POLLIN | POLLRDHUP) == (POLLIN | POLLRDHUP));
	CHECK(ioctl(tunnel, PACER_IOC_READ_TRACE, &room) == 5);
	CHECK(records[0].step == PACER_STEP_OPEN && records[1].step == PACER_STEP_TUNNEL);
	CHECK(records[2].step == PACER_STEP_WRITE && records[2].value == 5);
	close(flow);
}

/* More than a window each way, on edges alone: a missed wake-up is a time-out. */
static void edge_triggered(int tunnel)
{
	static char out[200000], in[sizeof(out)];
	struct epoll_event event = { .events = EPOLLIN | EPOLLOUT | EPOLLET };
	struct pacer_failure failure;
	int flow = ioctl(tunnel, PACER_IOC_CONNECT, O_NONBLOCK), watcher = epoll_create1(0), refusals = 0;
	size_t sent = 0, received = 0;
	ssize_t len;

	for (size_t i = 0; i < sizeof(out); i++)
		out[i] = (char)random();
	FAILS(read(flow, in, 1), EAGAIN);
	CHECK(epoll_ctl(watcher, EPOLL_CTL_ADD, flow, &event) == 0);
	while (received < sizeof(in)) {
		CHECK(epoll_wait(watcher, &event, 1, PATIENCE_MS) == 1 && !(event.events & EPOLLERR));
		while (sent < sizeof(out) && (len = write(flow, out + sent, sizeof(out) - sent)) > 0)
			sent += len;
		refusals += sent < sizeof(out);
		while ((len = read(flow, in + received, sizeof(in) - received)) > 0)
			received += len;
	}
	CHECK(refusals > 0 && memcmp(in, out, sizeof(out)) == 0);
	CHECK(ioctl(flow, PACER_IOC_ABORT) == 0 && await(flow, 0) == (POLLERR | POLLHUP));
	FAILS(read(flow, in, 1), ECONNRESET);
	CHECK(ioctl(flow, PACER_IOC_FAILURE, &failure) == 0 && failure.kind == PACER_FAILURE_RESET);
	CHECK(failure.code == PACER_RESET_ABORTED);
	close(watcher);
	close(flow);
}

/* Each number of version 0.1.0 does what its successor does, and later ioctls have none. */
static void released_numbers(void)
{
	struct pacer_configuration too_large = { .class_count = PACER_MAX_CLASSES + 1 };
	struct pacer_records no_room = { 0 };
	struct pacer_name name = { "none" };
	struct pacer_counters counters;
	struct pacer_failure failure;
	struct pacer_notice notice;
	struct pacer_tunnel peer;
	struct pacer_info info;
	int listener = open_device(), tunnel = open_device(), flow;

	CHECK(ioctl(listener, PACER_INFO, &info) == 0 && info.abi_version == PACER_ABI_VERSION);
	FAILS(ioctl(listener, PACER_CONFIGURE, &too_large), E2BIG);
	CHECK(ioctl(listener, PACER_LISTEN) == 0 && fcntl(listener, F_SETFL, O_NONBLOCK) == 0);
	FAILS(ioctl(listener, PACER_ACCEPT, 0), EAGAIN);
	CHECK(ioctl(listener, PACER_TRACE, &(__u64){ 0 }) == 0);
	CHECK(ioctl(listener, PACER_READ_TRACE, &no_room) == 0);
	CHECK(ioctl(tunnel, PACER_DIAL, &server) == 0 && await(tunnel, POLLOUT) == POLLOUT);
	CHECK(ioctl(tunnel, PACER_NOTICE, &notice) == 0 && notice.kind != 0);
	CHECK((flow = ioctl(tunnel, PACER_CONNECT, 0)) >= 0);
	CHECK(ioctl(flow, PACER_TUNNEL, &peer) == 0 && peer.peer.port == server.server.port);
	FAILS(ioctl(flow, PACER_INDICATE, &name), ENOENT);
	CHECK(write(flow, "old", 3) == 3 && ioctl(flow, PACER_DRAIN) == 0);
	CHECK(ioctl(flow, PACER_COUNTERS, &counters) == 0 && counters.bytes_written >= 3);
	CHECK(ioctl(flow, PACER_SHUTDOWN) == 0);
	FAILS(write(flow, "!", 1), EPIPE);
	CHECK(ioctl(flow, PACER_ABORT) == 0 && ioctl(flow, PACER_FAILURE, &failure) == 0);
	FAILS(ioctl(tunnel, _IOW(PACER_MAGIC, 17, __u64), &(__u64){ 0 }), ENOTTY);
	close(flow);
	close(tunnel);
	close(listener);
}

struct holder {
	int tunnel;
	const char *text;
	pthread_barrier_t written;
};

/* With descriptors of its own, this thread is sure to be the one that releases its flow. */
static void *hold_flow(void *argument)
{
	struct holder *holder = argument;
	ssize_t len = strlen(holder->text);
	int flow;

	CHECK(unshare(CLONE_FILES) == 0);
	flow = ioctl(holder->tunnel, PACER_IOC_CONNECT, 0);
	CHECK(write(flow, holder->text, len) == len);
	/* The server's answer shows that it has read the text, which a reset could discard. */
	CHECK(read(flow, &(char){ 0 }, 1) == 1);
	pthread_barrier_wait(&holder->written);
	for (;;)
		pause();
	return NULL;
}

/* Ends a process in each way, while its second thread has a flow on which it has written the way's name. */
static void exits(int tunnel)
{
	enum { SUCCESS, FAILURE, EXEC, KILL, ABORT, WAYS };
	static const char *const names[WAYS] = { "success", "failure", "exec", "kill", "abort" };

	for (int way = 0; way < WAYS; way++) {
		struct holder holder = { .tunnel = tunnel, .text = names[way] };
		pthread_t thread;
		pid_t child = fork();

		if (child != 0)
			continue;
		CHECK(pthread_barrier_init(&holder.written, NULL, 2) == 0);
		CHECK(pthread_create(&thread, NULL, hold_flow, &holder) == 0);
		pthread_barrier_wait(&holder.written);
		if (way == EXEC)
			CHECK(execlp("true", "true", NULL) == 0);
		if (way == KILL || way == ABORT)
			kill(getpid(), way == KILL ? SIGKILL : SIGABRT);
		exit(way == SUCCESS ? 0 : 3);
	}
	while (wait(NULL) > 0)
		;
}

static void tell_driver(const char *verb, const char *slot)
{
	char path[64];
	int fd;

	snprintf(path, sizeof(path), "/sys/bus/pci/drivers/pacer/%s", verb);
	fd = open(path, O_WRONLY);
	CHECK(fd >= 0 && write(fd, slot, strlen(slot)) > 0);
	close(fd);
}

/* Unbinds the device under sleeping readers and acceptors, and binds it again. */
static void unbind(const char *slot)
{
	struct epoll_event event = { .events = EPOLLIN };
	struct pacer_info info;
	int tunnel = dial(), listener = open_device(), watcher = epoll_create1(0);
	int flow = ioctl(tunnel, PACER_IOC_CONNECT, 0);
	pid_t reader, acceptor;
	char byte;

	CHECK(flow >= 0 && ioctl(listener, PACER_IOC_LISTEN) == 0);
	CHECK(epoll_ctl(watcher, EPOLL_CTL_ADD, flow, &event) == 0);
	if ((reader = fork()) == 0) {
		FAILS(read(flow, &byte, 1), ENODEV);
		exit(0);
	}
	if ((acceptor = fork()) == 0) {
		FAILS(ioctl(listener, PACER_IOC_ACCEPT, 0), ENODEV);
		exit(0);
	}
	/* The answers are the same if they are not asleep yet. */
	sleep(1);
	tell_driver("unbind", slot);
	reap(reader);
	reap(acceptor);
	CHECK(epoll_wait(watcher, &event, 1, 0) == 1 && (event.events & EPOLLHUP));

	tell_driver("bind", slot);
	FAILS(write(flow, "", 1), ENODEV);
	FAILS(ioctl(tunnel, PACER_IOC_CONNECT, 0), ENODEV);
	FAILS(ioctl(listener, PACER_IOC_INFO, &info), ENODEV);
	blocking(dial());
}

int main(int argc, char **argv)
{
	if (argc == 2) {
		struct pacer_info info;

		CHECK(ioctl(open_device(), PACER_IOC_INFO, &info) == 0);
		printf("%d %llu\n", !!(info.flags & PACER_WRITE_BACK), info.polls);
		return 0;
	}
	CHECK(argc > 2 && fread(&server.key, sizeof(server.key), 1, stdin) == 1);
	server.server.port = atoi(argv[2]);
	if (argc == 4) {
		unbind(argv[3]);
	} else if (strcmp(argv[1], "exits") == 0) {
		exits(dial());
	} else {
		int tunnel = dial();

		bad_arguments();
		unprivileged();
		blocking(tunnel);
		edge_triggered(tunnel);
		released_numbers();
	}
	return 0;
}
