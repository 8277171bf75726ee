/* SPDX-License-Identifier: MIT OR Apache-2.0 */
/*
 * The interface of /dev/pacerN. docs/internals/driver.md describes it.
 *
 * Times are in nanoseconds. Names are 1 to 32 of [A-Za-z0-9._-], padded with
 * zeros. Reserved fields are zero.
 */
#ifndef PACER_H
#define PACER_H

#include <linux/ioctl.h>
#include <linux/types.h>

#define PACER_ABI_VERSION 1
#define PACER_MAX_CLASSES 4096
#define PACER_MAX_KEYS 4096
#define PACER_MAX_SERVER_KEYS 4
#define PACER_MAX_REVOCATIONS 16384

struct pacer_name {
	char text[32];
};

struct pacer_key {
	__u8 bytes[32];
};

/* docs/reference/keys.md says how these three are derived. */
struct pacer_server_key {
	struct pacer_key secret;
	__u8 public_key[32];
};

struct pacer_credential {
	__u8 server[32];	/* its public key */
	char name[64];		/* of [A-Za-z0-9._@+-], padded with zeros */
	__u64 issued;		/* in seconds since 1970 */
	__u64 expires;		/* likewise, or ~0 */
	struct pacer_key secret;
	__u64 service;		/* up to 255, for the server's application */
};

struct pacer_revocation {
	__u64 client;		/* the digest of its name */
	__u64 before;		/* its credentials issued before this are refused */
};

#define PACER_HOLDER_KEY 1		/* number: the key's index */
#define PACER_HOLDER_CREDENTIAL 2	/* number: the service; name */

/* The client of an inward tunnel. */
struct pacer_holder {
	__u32 kind;		/* 0 if there is none */
	__u32 number;
	char name[64];
};

struct pacer_address {
	__u8 ip[16];		/* IPv6, or IPv4 as ::ffff:a.b.c.d */
	__u32 port;		/* in host order */
	__u32 scope;
};

#define PACER_CLASS_STEADY (1 << 0)
#define PACER_CLASS_IMMEDIATE (1 << 1)	/* release = "immediate" */
#define PACER_CLASS_INDICATED (1 << 2)	/* indicator_at is set */
#define PACER_CLASS_NAMEABLE (1 << 3)
#define PACER_CLASS_LEASED (1 << 4)	/* lease is set */
#define PACER_CLASS_EXTEND (1 << 5)	/* overrun = "extend" */
#define PACER_CLASS_ANCHORED (1 << 6)

struct pacer_class {
	struct pacer_name name;
	__u64 flags;
	__u64 spacing;
	__u64 up_spacing;	/* an exchange's request_spacing */
	union {
		__u64 indicator_at;
		__u64 lease;
	};
	/* The rest, except linger, is zero in a steady class. */
	__u32 request_cells;
	__u32 cells;
	union {
		__u64 delay;
		__u64 linger;
	};
	__u64 request_delay;
	__u64 greeting_delay;
	__u64 leak_budget;	/* bits, with PACER_CLASS_EXTEND */
	__u64 calls;		/* with PACER_CLASS_ANCHORED */
	__u64 call_spacing;
	__u64 reserved;
};

/* A run of slots with a spacing of their own. Unused ones are zero, and come last. */
struct pacer_phase {
	__u64 cells;
	__u64 spacing;
};

/* Zero leaves a setting unset. */
struct pacer_class_options {
	__u64 cell_size;
	__u64 poll;
	struct pacer_phase phases[4];
	struct pacer_phase up_phases[4];	/* an exchange's request_phases */
};

#define PACER_ATTACHED (1 << 0)
#define PACER_CONFIGURED (1 << 1)
#define PACER_WRITE_BACK (1 << 2)
#define PACER_OLD_SHAPER (1 << 3)	/* it has no options, policy or credentials */

struct pacer_info {
	__u64 abi_version;
	__u64 flags;
	__u64 payload;		/* bytes in a cell buffer, once attached */
	__u64 polls;
};

struct pacer_configuration {
	__u64 classes;		/* the address of an array of struct pacer_class */
	__u64 class_count;
	__u64 keys;		/* the address of an array of struct pacer_key */
	__u64 key_count;
};

struct pacer_full_configuration {
	struct pacer_configuration base;
	__u64 options;		/* the address of a struct pacer_class_options for each class, or 0 */
	__u64 server_keys;	/* the address of an array of struct pacer_server_key */
	__u64 server_key_count;
	__u64 revocations;	/* that of an array of struct pacer_revocation, in ascending order */
	__u64 revocation_count;
};

#define PACER_CONGESTION_BBR 0
#define PACER_CONGESTION_CUBIC 1

/* A share of 0 is dynamic: a client may take until it holds as much as is left free. */
struct pacer_policy {
	__u64 per_response;
	__u64 per_cell;
	__u64 keys_per_client;	/* each run of this many keys is one client's */
	__u64 flows;
	__u64 lanes;
	__u64 tunnels;
	__u64 memory;
	__u64 congestion;	/* PACER_CONGESTION_* */
	__u64 draining;		/* 1 to drain under the next configuration, and no later one */
};

struct pacer_dial {
	struct pacer_address server;
	struct pacer_key key;
	struct pacer_name class_name;
};

struct pacer_credential_dial {
	struct pacer_address server;
	struct pacer_credential credential;
	struct pacer_name class_name;
};

#define PACER_KEY_CREDENTIAL 0xfffffffe	/* in place of a key's index */

struct pacer_tunnel {
	struct pacer_address peer;
	struct pacer_class traffic_class;
	__u64 payload;
	__u64 key;		/* inward: its index in the last array of keys, or 0xffffffff */
};

#define PACER_MAX_LISTED 1024	/* by PACER_IOC_CLIENTS */

struct pacer_client {
	struct pacer_tunnel tunnel;
	struct pacer_holder holder;
};

#define PACER_FAILURE_RESET 1	/* code: PACER_RESET_* */
#define PACER_FAILURE_TUNNEL_ENDED 2	/* code: PACER_ENDED_* */
#define PACER_FAILURE_DETACHED 3	/* code: PACER_DETACHED_* */
#define PACER_FAILURE_UNREACHABLE 4	/* code: PACER_UNREACHABLE_* */

/* Why a flow was reset. */
#define PACER_RESET_ABORTED 1
#define PACER_RESET_OVERRUN 2
#define PACER_RESET_GAP 3	/* some bytes did not reach the other end */
#define PACER_RESET_NO_MEMORY 4
#define PACER_RESET_PROTOCOL 5
#define PACER_RESET_UNANSWERED 6
#define PACER_RESET_UNKNOWN 7	/* the other end has no room for it, or has restarted */
#define PACER_RESET_UNCALLED 8	/* no exchange of its anchored class came in time */
#define PACER_RESET_UNSENT 9	/* its request waited too long, or kept missing its slots */

/* Why a tunnel ended. */
#define PACER_ENDED_CLOSED 1	/* at this end */
#define PACER_ENDED_PEER_CLOSED 2
#define PACER_ENDED_SILENCE 3
#define PACER_ENDED_STALLED 4	/* notes arrive but cells do not */
#define PACER_ENDED_REVOKED 5
#define PACER_ENDED_EXHAUSTED 6	/* out of packet or exchange numbers */

/* Why the guest lost its shaper. */
#define PACER_DETACHED_NO_SHAPER 1
#define PACER_DETACHED_VERSION 2	/* detail: newest << 32 | oldest version served */
#define PACER_DETACHED_RESTARTED 3
#define PACER_DETACHED_CORRUPT 4
#define PACER_DETACHED_NO_MEMORY 5
#define PACER_DETACHED_CUT_OFF 6	/* detail: PACER_FAULT_* */

/* Why the shaper cut the guest off. */
#define PACER_FAULT_VERSION 1
#define PACER_FAULT_INDEX 2
#define PACER_FAULT_COMMAND 3
#define PACER_FAULT_CELL 4
#define PACER_FAULT_OVERFLOW 5	/* the guest stopped reading its events */

/* Why an outward tunnel is not up. */
#define PACER_UNREACHABLE_SILENCE 1
#define PACER_UNREACHABLE_UNKNOWN_CLASS 2
#define PACER_UNREACHABLE_FULL 3
#define PACER_UNREACHABLE_CELL_SIZE 4
#define PACER_UNREACHABLE_FORBIDDEN 5	/* detail: PACER_DENIED_*, or 0 */

/* Why a credential is of no use. */
#define PACER_DENIED_EXPIRED 1
#define PACER_DENIED_REVOKED 2
#define PACER_DENIED_OLD_SHAPER 3

/* Why the shaper left out a class or a key. */
#define PACER_REJECTED_SPACING 1
#define PACER_REJECTED_TOO_MANY_CLASSES 2
#define PACER_REJECTED_TOO_MANY_KEYS 3

struct pacer_failure {
	__u64 kind;		/* 0 if it has not failed */
	__u64 code;
	__u64 detail;
};

#define PACER_LEAK_MISSED_DEADLINE 0
#define PACER_LEAK_LEASE_RENEWAL 1
#define PACER_LEAK_REQUEST_SPILL 2
#define PACER_LEAK_RESET 3
#define PACER_LEAK_LATE_INDICATOR 4
#define PACER_LEAK_IMMEDIATE_RELEASE 5
#define PACER_LEAK_LATE_CLOSE 6
#define PACER_LEAK_EXTENSION 7
#define PACER_LEAK_INTERVAL 8
#define PACER_LEAK_MISPREDICTION 9

struct pacer_ledger_entry {
	__u64 count;
	__u64 bits;
};

struct pacer_counters {
	/* Public. */
	__u64 cells_sent;
	__u64 cells_received;
	__u64 cells_lost;
	__u64 notes_sent;
	__u64 bytes_sent;
	__u64 key_renewals;
	__u64 tunnels;
	__u64 exchanges;
	/* These depend on secrets. */
	__u64 flows;
	__u64 open_flows;
	__u64 bytes_written;
	__u64 bytes_read;
	__u64 payload_cells;
	__u64 retransmissions;
	__u64 repairs;
	__u64 overruns;
	__u64 failures;
	__u64 memory;
	union {
		__u64 reserved[6];
		struct {	/* What the ledger is to be read against. */
			__u64 batches;
			__u64 misses;
			__u64 host_misses;
			__u64 absence_bits;
		};
	};
	struct pacer_ledger_entry ledger[16];
};

#define PACER_LIMIT_TUNNELS 0
#define PACER_LIMIT_CLIENT_TUNNELS 1
#define PACER_LIMIT_LANES 2
#define PACER_LIMIT_CLIENT_LANES 3
#define PACER_LIMIT_FLOWS 4
#define PACER_LIMIT_CLIENT_FLOWS 5
#define PACER_LIMIT_MEMORY 6
#define PACER_LIMIT_CLIENT_MEMORY 7
#define PACER_LIMIT_WAIT 8
#define PACER_LIMIT_EXPIRED 9
#define PACER_LIMIT_REVOKED 10
#define PACER_LIMIT_STALE 11

struct pacer_refusal {
	__u64 count;
	struct pacer_address peer;	/* of the last one */
	struct pacer_holder holder;
};

struct pacer_refusals {
	struct pacer_refusal limit[16];
};

#define PACER_NOTICE_ATTACHED 1
#define PACER_NOTICE_DETACHED 2		/* code: PACER_DETACHED_*; first: its detail */
#define PACER_NOTICE_TUNNEL_UP 3	/* tunnel */
#define PACER_NOTICE_TUNNEL_DOWN 4	/* code: PACER_ENDED_*; tunnel.peer */
#define PACER_NOTICE_DIAL_FAILED 5	/* code: PACER_UNREACHABLE_* */
#define PACER_NOTICE_TOO_LARGE 6	/* class_name; first: bytes written, second: capacity */
#define PACER_NOTICE_LATE 7		/* class_name; first: how late */
#define PACER_NOTICE_LATE_INDICATOR 8	/* class_name */
#define PACER_NOTICE_REJECTED 9		/* code: PACER_REJECTED_* */

struct pacer_notice {
	__u64 kind;
	__u64 code;
	__u64 first;
	__u64 second;
	struct pacer_name class_name;
	struct pacer_tunnel tunnel;
};

struct pacer_full_notice {
	struct pacer_notice base;
	struct pacer_holder holder;	/* of an inward tunnel that is up or down */
};

#define PACER_STEP_OPEN 1	/* value: the index of the client's class */
#define PACER_STEP_ARRIVAL 2	/* value: bytes */
#define PACER_STEP_ANCHOR 3
#define PACER_STEP_WRITE 4	/* value: bytes */
#define PACER_STEP_INDICATOR 5	/* value: the index of the class named */
#define PACER_STEP_CLOSE 6
#define PACER_STEP_OVERRUN 7
#define PACER_STEP_DROPPED 8	/* value: records that found no room */
#define PACER_STEP_TUNNEL 9	/* value: the steady tunnel that the flow shares */

struct pacer_record {
	__u64 time;		/* CLOCK_MONOTONIC */
	__u64 flow;
	__u64 step;
	__u64 value;
};

struct pacer_records {
	__u64 records;		/* the address of an array of struct pacer_record, or pacer_client */
	__u64 count;
};

#define PACER_IOC_TYPE 0xb9

#define PACER_IOC_INFO _IOR(PACER_IOC_TYPE, 1, struct pacer_info)
#define PACER_IOC_CONFIGURE _IOW(PACER_IOC_TYPE, 2, struct pacer_configuration)
#define PACER_IOC_LISTEN _IO(PACER_IOC_TYPE, 3)
#define PACER_IOC_ACCEPT _IO(PACER_IOC_TYPE, 4)	/* takes O_NONBLOCK | O_CLOEXEC */
#define PACER_IOC_DIAL _IOW(PACER_IOC_TYPE, 5, struct pacer_dial)
#define PACER_IOC_CONNECT _IO(PACER_IOC_TYPE, 6)	/* takes O_NONBLOCK | O_CLOEXEC */
#define PACER_IOC_SHUTDOWN _IO(PACER_IOC_TYPE, 7)
#define PACER_IOC_ABORT _IO(PACER_IOC_TYPE, 8)
#define PACER_IOC_DRAIN _IO(PACER_IOC_TYPE, 9)
#define PACER_IOC_INDICATE _IOW(PACER_IOC_TYPE, 10, struct pacer_name)
#define PACER_IOC_TUNNEL _IOR(PACER_IOC_TYPE, 11, struct pacer_tunnel)
#define PACER_IOC_FAILURE _IOR(PACER_IOC_TYPE, 12, struct pacer_failure)
#define PACER_IOC_COUNTERS _IOR(PACER_IOC_TYPE, 13, struct pacer_counters)
#define PACER_IOC_NOTICE _IOR(PACER_IOC_TYPE, 14, struct pacer_notice)
#define PACER_IOC_TRACE _IOW(PACER_IOC_TYPE, 15, __u64)
#define PACER_IOC_READ_TRACE _IOW(PACER_IOC_TYPE, 16, struct pacer_records)
#define PACER_IOC_LEASE_GRID _IOW(PACER_IOC_TYPE, 17, __u64)
#define PACER_IOC_POLICY _IOW(PACER_IOC_TYPE, 18, struct pacer_policy)
#define PACER_IOC_REFUSALS _IOR(PACER_IOC_TYPE, 19, struct pacer_refusals)
#define PACER_IOC_CONFIGURE_FULL _IOW(PACER_IOC_TYPE, 20, struct pacer_full_configuration)
#define PACER_IOC_CLASS_OPTIONS _IOR(PACER_IOC_TYPE, 21, struct pacer_class_options)
#define PACER_IOC_DIAL_CREDENTIAL _IOW(PACER_IOC_TYPE, 22, struct pacer_credential_dial)
#define PACER_IOC_HOLDER _IOR(PACER_IOC_TYPE, 23, struct pacer_holder)
#define PACER_IOC_CLIENTS _IOW(PACER_IOC_TYPE, 24, struct pacer_records)
#define PACER_IOC_NOTICE_FULL _IOR(PACER_IOC_TYPE, 25, struct pacer_full_notice)

/*
 * The numbers of version 0.1.0, whose type byte CXL uses too. They differ from
 * those above only in that byte, and the driver answers both. A driver of
 * version 0.1.0 answers only these.
 */
#define PACER_MAGIC 0xce

#define PACER_INFO _IOR(PACER_MAGIC, 1, struct pacer_info)
#define PACER_CONFIGURE _IOW(PACER_MAGIC, 2, struct pacer_configuration)
#define PACER_LISTEN _IO(PACER_MAGIC, 3)
#define PACER_ACCEPT _IO(PACER_MAGIC, 4)
#define PACER_DIAL _IOW(PACER_MAGIC, 5, struct pacer_dial)
#define PACER_CONNECT _IO(PACER_MAGIC, 6)
#define PACER_SHUTDOWN _IO(PACER_MAGIC, 7)
#define PACER_ABORT _IO(PACER_MAGIC, 8)
#define PACER_DRAIN _IO(PACER_MAGIC, 9)
#define PACER_INDICATE _IOW(PACER_MAGIC, 10, struct pacer_name)
#define PACER_TUNNEL _IOR(PACER_MAGIC, 11, struct pacer_tunnel)
#define PACER_FAILURE _IOR(PACER_MAGIC, 12, struct pacer_failure)
#define PACER_COUNTERS _IOR(PACER_MAGIC, 13, struct pacer_counters)
#define PACER_NOTICE _IOR(PACER_MAGIC, 14, struct pacer_notice)
#define PACER_TRACE _IOW(PACER_MAGIC, 15, __u64)
#define PACER_READ_TRACE _IOW(PACER_MAGIC, 16, struct pacer_records)

#endif
