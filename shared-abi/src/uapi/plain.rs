//! Copying arguments as bytes, without unsafe code.

/// Integers, and arrays and structs of them that have no padding. Any bytes are a valid value.
pub trait Plain: Copy {
    /// The value whose bytes are all 0.
    const ZERO: Self;

    /// Takes the value's bytes from the front of `bytes`, in little-endian order. Missing ones are 0.
    fn read(bytes: &mut impl Iterator<Item = u8>) -> Self;

    /// The inverse of [`read`](Self::read). What does not fit is left out.
    fn write<'a>(&self, bytes: &mut impl Iterator<Item = &'a mut u8>);

    /// The value that has these words. It does not compile unless the sizes are equal.
    fn from_words<const N: usize>(words: [u64; N]) -> Self {
        const { assert!(size_of::<Self>() == size_of::<[u64; N]>()) };
        Self::read(&mut words.map(u64::to_le_bytes).as_flattened().iter().copied())
    }

    /// The inverse of [`from_words`](Self::from_words).
    fn to_words<const N: usize>(&self) -> [u64; N] {
        const { assert!(size_of::<Self>() == size_of::<[u64; N]>()) };
        let mut words = [[0; 8]; N];
        self.write(&mut words.as_flattened_mut().iter_mut());
        words.map(u64::from_le_bytes)
    }
}

macro_rules! integers {
    ($($type:ty)+) => {$(
        impl Plain for $type {
            const ZERO: Self = 0;

            fn read(bytes: &mut impl Iterator<Item = u8>) -> Self {
                Self::from_le_bytes(core::array::from_fn(|_| bytes.next().unwrap_or(0)))
            }

            fn write<'a>(&self, bytes: &mut impl Iterator<Item = &'a mut u8>) {
                self.to_le_bytes().into_iter().zip(bytes).for_each(|(value, byte)| *byte = value);
            }
        }
    )+};
}

integers!(u8 u32 u64);

impl<T: Plain, const N: usize> Plain for [T; N] {
    const ZERO: Self = [T::ZERO; N];

    fn read(bytes: &mut impl Iterator<Item = u8>) -> Self {
        core::array::from_fn(|_| T::read(bytes))
    }

    fn write<'a>(&self, bytes: &mut impl Iterator<Item = &'a mut u8>) {
        self.iter().for_each(|item| item.write(bytes));
    }
}

/// Declares `repr(C)` structs that are [`Plain`], and a table of their layouts.
macro_rules! plain_structs {
    ($($(#[$meta:meta])+ pub struct $name:ident { $($(#[$doc:meta])+ pub $field:ident: $type:ty,)+ })+) => {
        $(
            $(#[$meta])+
            #[repr(C)]
            #[derive(Clone, Copy, PartialEq, Eq)]
            pub struct $name {
                $($(#[$doc])+ pub $field: $type,)+
            }

            const _: () = assert!(size_of::<$name>() == 0 $(+ size_of::<$type>())+, "it has padding");

            impl Plain for $name {
                const ZERO: Self = Self { $($field: Plain::ZERO,)+ };

                fn read(bytes: &mut impl Iterator<Item = u8>) -> Self {
                    Self { $($field: Plain::read(bytes),)+ }
                }

                fn write<'a>(&self, bytes: &mut impl Iterator<Item = &'a mut u8>) {
                    $(self.$field.write(bytes);)+
                }
            }
        )+

        /// Each struct's name and size, and each field's name, offset and size, for the test of the C header.
        #[doc(hidden)]
        pub const LAYOUTS: &[(&str, usize, &[(&str, usize, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), core::mem::offset_of!($name, $field), size_of::<$type>())),+],
        )),+];
    };
}
pub(super) use plain_structs;
