//! The shaping VM. The rest is a library so that it can compile while the kernel does.

fn main() {
    pacer_shaper::run()
}
