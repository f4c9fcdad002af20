// The daemon's list of cameras.
#ifndef TENSORD_CAMERAS_LIST_H
#define TENSORD_CAMERAS_LIST_H

#include "control/runtime.h"

tensord_status list_cameras(tensord_runtime *runtime, Limit limit, const tensord_camera_list **list);

static inline void camera_list_drop(const tensord_camera_list **list) { tensord_camera_list_close(*list); }
#define SCOPED_CAMERA_LIST SCOPED(camera_list_drop) const tensord_camera_list

#endif
