# The wheel: the binding beside the shared library and its header, and the command among the scripts.
if(NOT SKBUILD)
  return()
endif()

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
if(SKBUILD_SABI_VERSION)
  set(stable_abi USE_SABI ${SKBUILD_SABI_VERSION})
endif()
file(GLOB binding_sources CONFIGURE_DEPENDS binding/*)
add_custom_command(
  OUTPUT _core.c
  COMMAND Python::Interpreter -m cython -3 --module-name tensorweir._core
          ${CMAKE_CURRENT_SOURCE_DIR}/binding/_core.pyx -o _core.c
  DEPENDS ${binding_sources})
python_add_library(_core MODULE ${CMAKE_CURRENT_BINARY_DIR}/_core.c ${stable_abi} WITH_SOABI)
target_link_libraries(_core PRIVATE tensorweir)
target_compile_options(_core PRIVATE -O1)
set_target_properties(_core PROPERTIES INSTALL_RPATH "$ORIGIN")

install(TARGETS _core DESTINATION tensorweir)
install(FILES $<TARGET_FILE:tensorweir> DESTINATION tensorweir
        RENAME $<TARGET_SONAME_FILE_NAME:tensorweir>)
install(FILES ${PROJECT_SOURCE_DIR}/include/tensorweir.h DESTINATION tensorweir/include)
install(TARGETS tensorweir_cli DESTINATION ${SKBUILD_SCRIPTS_DIR})
if(TW_PORTABLE)
  foreach(bundled jansson pcre2)
    install(FILES /usr/share/doc/lib${bundled}-dev/copyright
            DESTINATION ${SKBUILD_METADATA_DIR}/licenses/${bundled})
  endforeach()
endif()
