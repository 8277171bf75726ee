// SPDX-License-Identifier: MIT OR Apache-2.0
/*
 * A server that names the class of each answer.
 *
 * A request is a line with a number, and the answer is that many bytes. An
 * observer learns only whether the answer needed the class "large".
 *
 *   cc -I../include -o indicate indicate.c
 *   ./indicate /dev/pacer0 < key.bin	# 32 raw bytes
 */
#include <err.h>
#include <errno.h>
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "pacer.h"

#define MS 1000000ULL
#define CELL 1160UL		/* the bytes of a stream in one cell */
#define SMALL 10
#define LARGE 100

/* An ioctl that also works on a driver of version 0.1.0. */
static int call(int fd, unsigned long number, unsigned long argument)
{
	int result = ioctl(fd, number, argument);

	if (result < 0 && errno == ENOTTY)
		result = ioctl(fd, _IOC(_IOC_DIR(number), PACER_MAGIC, _IOC_NR(number),
					_IOC_SIZE(number)), argument);
	return result;
}

static void configure(int device)
{
	struct pacer_class classes[2] = { {
		.name = { "default" },
		.flags = PACER_CLASS_INDICATED,
		.indicator_at = 400 * MS,
		.delay = 500 * MS,
		.spacing = 2 * MS,
		.cells = SMALL,
		.request_delay = 50 * MS,
		.up_spacing = 2 * MS,
		.request_cells = 1,
		.greeting_delay = 100 * MS,
	} };
	struct pacer_key key;
	struct pacer_configuration configuration = {
		.classes = (uintptr_t)classes,
		.class_count = 2,
		.keys = (uintptr_t)&key,
		.key_count = 1,
	};

	classes[1] = classes[0];
	classes[1].name = (struct pacer_name){ "large" };
	classes[1].flags |= PACER_CLASS_NAMEABLE;
	classes[1].cells = LARGE;

	if (fread(&key, sizeof(key), 1, stdin) != 1)
		errx(1, "give a key of 32 bytes on standard input");
	if (call(device, PACER_IOC_CONFIGURE, (uintptr_t)&configuration) < 0)
		err(1, "configure");
}

static int answer(int flow)
{
	static const struct pacer_name large = { "large" };
	static char bytes[LARGE * CELL];
	char request[32] = "";
	size_t len;

	/* The class has one request cell, so the line arrives whole. */
	if (read(flow, request, sizeof(request) - 1) <= 0)
		return -1;
	len = strtoul(request, NULL, 10);
	if (len > sizeof(bytes))
		return -1;
	if (len > SMALL * CELL && call(flow, PACER_IOC_INDICATE, (uintptr_t)&large) < 0)
		return -1;
	memset(bytes, '.', len);
	return write(flow, bytes, len) == (ssize_t)len ? 0 : -1;
}

int main(int argc, char **argv)
{
	int device;

	if (argc != 2)
		errx(2, "usage: %s DEVICE < KEY", argv[0]);
	device = open(argv[1], O_RDWR | O_CLOEXEC);
	if (device < 0)
		err(1, "%s", argv[1]);
	if (call(device, PACER_IOC_LISTEN, 0) < 0)
		err(1, "listen");
	configure(device);

	for (;;) {
		int flow = call(device, PACER_IOC_ACCEPT, O_CLOEXEC);

		if (flow < 0)
			err(1, "accept");
		/* A plain close would pass a failure off as an empty answer. */
		if (answer(flow) < 0)
			call(flow, PACER_IOC_ABORT, 0);
		close(flow);
	}
}
