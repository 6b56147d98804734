// The checks that `layout.rs` appends to a source, which hold its types to those in Rust.
#pragma once

// Stands for Rust's `Address`, which does not say what it points to.
struct AnyPointer;

template <class Actual, class Expected> constexpr bool IS_TYPE = false;
template <class Same> constexpr bool IS_TYPE<Same, Same> = true;
template <class Target> constexpr bool IS_TYPE<Target*, AnyPointer> = true;

// NVRTC has neither `offsetof` nor `__builtin_offsetof`, and a cast is not a constant expression.
#define OFFSET_OF(Struct, field) __INTADDR__(&((Struct*)0)->field)

#define CHECK_FIELD(Struct, field, offset, Type)                                                        \
    static_assert(OFFSET_OF(Struct, field) == offset, #Struct "::" #field " is at offset " #offset " in Rust"); \
    static_assert(IS_TYPE<decltype(Struct::field), Type>, #Struct "::" #field " is " #Type " in Rust")
#define CHECK_SIZE(Struct, size) static_assert(sizeof(Struct) == size, #Struct " has " #size " bytes in Rust")
#define CHECK_VALUE(enumerator, value) static_assert(enumerator == value, #enumerator " is " #value " in Rust")
